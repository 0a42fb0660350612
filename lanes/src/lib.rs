//! Internal to tensorkiln: micro-kernel arithmetic, written once for every vector width.
