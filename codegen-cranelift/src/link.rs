//! Joins compiled functions in this process's memory.

use cranelift_codegen::binemit::Reloc;
use cranelift_module::{ModuleReloc, ModuleRelocTarget, default_libcall_names};
use object::elf;
use tensorkiln_ir::{Error, Result, abi};
use tensorkiln_runtime::{Code, Site, WritableCode};

use crate::{Compiled, Unit, failed};

/// A cache line, so that a loop's speed does not depend on the functions before it.
pub(crate) const FUNCTION_ALIGNMENT: usize = 64;
const _: () = assert!(FUNCTION_ALIGNMENT.is_multiple_of(abi::ALIGNMENT), "data is placed alike");

impl Unit<'_> {
    /// Links every function of the module, given in its order, asking `resolve` for each import.
    pub fn link(
        &self,
        compiled: &[Compiled],
        resolve: &dyn Fn(&str) -> Option<*const u8>,
    ) -> Result<Code> {
        let code = compiled.iter().map(|code| &code.bytes);
        let parts = Vec::from_iter(code.chain(self.module.data.iter().map(|(_, bytes)| bytes)));
        let (mut starts, mut end) = (Vec::new(), 0);
        for part in &parts {
            starts.push(end);
            end += part.len().next_multiple_of(FUNCTION_ALIGNMENT);
        }
        let mut memory = WritableCode::new(end)?;
        for (part, &start) in parts.iter().zip(&starts) {
            memory[start..][..part.len()].copy_from_slice(part);
        }

        let base = memory.as_ptr() as i64;
        let import = |name: &str| {
            let missing = || Error::new(format!("the code calls {name:?}, which is not defined"));
            resolve(name).map(|address| address as i64).ok_or_else(missing)
        };
        let address = |target: &ModuleRelocTarget| match *target {
            ModuleRelocTarget::User { namespace: 0, index } => {
                match (index as usize).checked_sub(compiled.len()) {
                    Some(position) => import(self.imports[position]),
                    None => Ok(base + starts[index as usize] as i64),
                }
            }
            ModuleRelocTarget::User { index, .. } => {
                Ok(base + starts[compiled.len() + index as usize] as i64)
            }
            ModuleRelocTarget::LibCall(call) => import(&default_libcall_names()(call)),
            ref other => Err(failed(format!("cannot link to {other}"))),
        };
        for (code, start) in compiled.iter().zip(&starts) {
            for &ModuleReloc { offset, kind, ref name, addend } in &code.relocations {
                let (at, target) = (start + offset as usize, address(name)?);
                let site = Site { address: base + at as i64, target, table_entry: 0, addend };
                let patched = elf_type(kind).and_then(|kind| site.patch(kind, &mut memory[at..]));
                patched.ok_or_else(|| failed(format!("cannot apply {kind} to {name}")))?;
            }
        }
        let symbols = self.module.functions.iter().zip(compiled).zip(starts);
        let symbols = symbols.map(|((function, code), start)| {
            (function.name.clone(), start..start + code.bytes.len())
        });
        memory.finish(end, symbols.collect())
    }
}

/// In process, an import is reached by its whole address, so nothing needs a table or a stub.
fn elf_type(kind: Reloc) -> Option<u32> {
    Some(match kind {
        Reloc::Abs8 => elf::R_X86_64_64,
        Reloc::X86PCRel4 | Reloc::X86CallPCRel4 => elf::R_X86_64_PC32,
        Reloc::Arm64Call => elf::R_AARCH64_CALL26,
        Reloc::Aarch64AdrPrelPgHi21 => elf::R_AARCH64_ADR_PREL_PG_HI21,
        Reloc::Aarch64AddAbsLo12Nc => elf::R_AARCH64_ADD_ABS_LO12_NC,
        _ => return None,
    })
}
