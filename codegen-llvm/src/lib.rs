//! Internal to tensorkiln: kernel IR to machine code through LLVM.
