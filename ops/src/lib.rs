//! Internal to tensorkiln: the graph builder, compositions and gradients.
