//! Tests of the importers.

mod decoder;
