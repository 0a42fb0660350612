//! The code of one object for each of its instruction sets.
//!
//! All are lowered from the same fused kernels, so they share a signature, records and weights.

use tensorkiln_ir::kernel::{Block, Callee, Inst, Module, Statement};
use tensorkiln_ir::{Isa, ObjectPlan, Program, Result, abi, ensure};

/// They are asked before the processor is known to fit, so they use only its baseline.
const QUERIES: [&str; 4] =
    [abi::ARENA_BYTES, abi::WORKER_BYTES, abi::OUTPUT_BYTES, abi::OUTPUT_SHAPE];

/// One instruction set's code.
#[derive(Hash)]
pub(super) struct Variant {
    pub(super) isa: Isa,
    /// Starts each of its names. That of an object's only variant is empty.
    pub(super) prefix: String,
    module: Module,
}

/// Takes the programs apart into what they share, as the first of them, and their code.
pub(super) fn split(mut programs: Vec<(Isa, Program)>) -> Result<(Program, Vec<Variant>)> {
    // VNNI adds nothing but dot products, and the set that it extends is among the others.
    if programs.len() > 1 {
        programs.retain(|(isa, program)| !isa.has_vnni() || has_dot_products(&program.module));
    }
    let is_only = programs.len() == 1;
    let variants = programs.iter_mut().map(|(isa, program)| {
        // An exported name starts with a letter, so these cannot clash with one.
        let prefix = if is_only { String::new() } else { format!("_{}_", identifier(*isa)) };
        Variant { isa: *isa, prefix, module: std::mem::take(&mut program.module) }
    });
    let variants = variants.collect();
    let (_, first) = programs.remove(0);
    for (isa, other) in &programs {
        let is_alike = (&other.signature, &other.params, &other.faults, other.blobs.len())
            == (&first.signature, &first.params, &first.faults, first.blobs.len());
        ensure!(is_alike, Internal, "the code for {isa} cannot share the others' params");
    }
    Ok((first, variants))
}

fn has_dot_products(module: &Module) -> bool {
    let mut found = false;
    for function in &module.functions {
        function.body.walk(&mut |it| found |= matches!(it, Statement::Let(_, Inst::Dot(..))));
    }
    found
}

/// The name of `isa` as part of a symbol.
pub(super) fn identifier(isa: Isa) -> String {
    isa.name().replace(['-', '.'], "_")
}

impl Variant {
    /// The name that the program's `name` has in the object.
    pub(super) fn symbol(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(super) fn add_to(self, plan: &mut ObjectPlan) {
        let Self { isa, prefix, module } = self;
        for mut function in module.functions {
            plan.isas.push(if QUERIES.contains(&&*function.name) { isa.baseline() } else { isa });
            function.name.insert_str(0, &prefix);
            add_prefix(&mut function.body, &prefix);
            plan.module.functions.push(function);
        }
        let data = module.data.into_iter().map(|(name, bytes)| (format!("{prefix}{name}"), bytes));
        plan.module.data.extend(data);
    }
}

fn add_prefix(block: &mut Block, prefix: &str) {
    for statement in &mut block.statements {
        match statement {
            Statement::Call { callee: Callee::Local(name), .. }
            | Statement::Let(_, Inst::FunctionAddress(name) | Inst::DataAddress(name)) => {
                name.insert_str(0, prefix);
            }
            Statement::For { body, .. } | Statement::While { body, .. } => add_prefix(body, prefix),
            Statement::If { arms, .. } => arms.iter_mut().for_each(|arm| add_prefix(arm, prefix)),
            _ => {}
        }
    }
}
