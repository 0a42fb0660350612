//! A native compiler for tensor graphs on CPUs.
