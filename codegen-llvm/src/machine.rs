//! The calls into LLVM. Each has a context of its own, so any number can run at once.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;
use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::llvm_sys::{core::LLVMDisposeMessage, ir_reader::LLVMParseIRInContext2};
use inkwell::memory_buffer::MemoryBuffer;
use inkwell::module::{Linkage, Module};
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{CodeModel, FileType, InitializationConfig, RelocMode};
use inkwell::targets::{Target, TargetMachine, TargetTriple};
use tensorkiln_ir::{Error, ErrorKind, Result};

use crate::{Output, Unit, cpu};

/// The kernel builder has done the rest. These clean up after the expansions of this crate.
const PASSES: &str = "function(early-cse,instcombine<no-verify-fixpoint>)";

pub(crate) fn host_name() -> String {
    TargetMachine::get_host_cpu_name().to_string_lossy().into_owned()
}

pub(crate) fn version() -> (u32, u32, u32) {
    inkwell::support::get_llvm_version()
}

fn failed(cause: impl ToString) -> Error {
    Error::of(ErrorKind::Internal, format!("LLVM failed: {}", cause.to_string()))
}

/// inkwell's own `create_module_from_ir` leaks the text with LLVM 22, which only borrows it.
fn parse<'a>(context: &'a Context, text: &str) -> Result<Module<'a>> {
    let buffer = MemoryBuffer::create_from_memory_range_copy(text.as_bytes(), "tensorkiln");
    let (mut module, mut message) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: LLVM sets either a module of this context or a message, and both become ours.
    unsafe {
        if LLVMParseIRInContext2(context.raw(), buffer.as_mut_ptr(), &mut module, &mut message) == 0
        {
            return Ok(Module::new(module));
        }
        let error = failed(CStr::from_ptr(message).to_string_lossy());
        LLVMDisposeMessage(message);
        Err(error)
    }
}

/// Compiles `text`, and defines the module's data in it if `data`.
pub(crate) fn emit(unit: &Unit, text: &str, data: bool, output: Output) -> Result<Vec<u8>> {
    static TARGETS: [Once; 2] = [const { Once::new() }; 2];
    let parts = InitializationConfig { disassembler: false, ..InitializationConfig::default() };
    match unit.common_isa.is_arm() {
        true => TARGETS[0].call_once(|| Target::initialize_aarch64(&parts)),
        false => TARGETS[1].call_once(|| Target::initialize_x86(&parts)),
    }
    let triple = TargetTriple::create(&unit.triple);
    let (level, features) = (OptimizationLevel::Default, unit.features(unit.common_isa));
    let machine = Target::from_triple(&triple)
        .map_err(failed)?
        .create_target_machine(
            &triple,
            cpu(unit.common_isa),
            &features,
            level,
            RelocMode::PIC,
            CodeModel::Small,
        )
        .ok_or_else(|| failed(format!("it has no machine for {}", unit.triple)))?;
    let layout = machine.get_target_data().get_data_layout();
    let layout = layout.as_str().to_string_lossy();
    let source =
        format!("target datalayout = \"{layout}\"\ntarget triple = \"{}\"\n{text}", unit.triple);

    let context = Context::create();
    let module = parse(&context, &source)?;
    for (name, bytes) in &unit.module.data {
        if let Some(global) = module.get_global(name).filter(|_| data) {
            global.set_initializer(&context.const_string(bytes, false));
            let is_exported = unit.is_exported(name);
            global.set_linkage(if is_exported { Linkage::External } else { Linkage::Internal });
        }
    }
    if cfg!(debug_assertions) {
        module.verify().map_err(failed)?;
    }
    module.run_passes(PASSES, &machine, PassBuilderOptions::create()).map_err(failed)?;
    let kind = match output {
        Output::Text => return Ok(module.print_to_string().to_bytes().to_vec()),
        Output::Assembly => FileType::Assembly,
        Output::Object => FileType::Object,
    };
    let buffer = machine.write_to_memory_buffer(&module, kind).map_err(failed)?;
    Ok(buffer.as_slice().to_vec())
}
