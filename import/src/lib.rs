//! Internal to tensorkiln: files to graphs and tensors.
