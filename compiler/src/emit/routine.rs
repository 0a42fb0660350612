//! Routines, such as the micro-kernels: functions that a module has once, for all of its kernels.

use tensorkiln_ir::Target;
use tensorkiln_ir::kernel::{Access, Builder, Callee, Function, Type, Var};

use super::Emitter;

/// The `i64` arguments of a routine, which are passed in memory. [`arguments`] declares them.
pub trait Arguments {
    fn into_fields(self) -> Vec<Var>;
    fn from_fields(next: impl FnMut() -> Var) -> Self;
}

/// Declares a struct of [`Arguments`], with a [`Var`] for each name.
macro_rules! arguments {
    ($(#[$doc:meta])* $name:ident { $($(#[$meaning:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name {
            $($(#[$meaning])* pub $field: tensorkiln_ir::kernel::Var,)*
        }

        impl $crate::emit::Arguments for $name {
            fn into_fields(self) -> Vec<tensorkiln_ir::kernel::Var> {
                vec![$(self.$field),*]
            }

            fn from_fields(mut next: impl FnMut() -> tensorkiln_ir::kernel::Var) -> Self {
                Self { $($field: next()),* }
            }
        }
    };
}
pub(crate) use arguments;

pub trait Routine: Send + Sync + Sized + 'static {
    type Arguments: Arguments;

    /// Routines of one name are one function.
    fn name(&self) -> String;

    /// The optional parts of that function which this call may need, as bits.
    fn variants(&self) -> u32 {
        0
    }

    /// Emits the body, with the `variants` that any call of the module needs.
    fn emit(&self, e: &mut Emitter, arguments: Self::Arguments, variants: u32);
}

/// A kernel's call of a routine.
pub struct RoutineUse {
    pub name: String,
    pub variants: u32,
    pub generate: Box<Generator>,
}

type Generator = dyn Fn(Target, u32) -> Function + Send + Sync;

impl<Frame> Emitter<Frame> {
    pub fn call<R: Routine>(&mut self, routine: R, arguments: R::Arguments) {
        let (name, variants, fields) =
            (routine.name(), routine.variants(), arguments.into_fields());
        let slot = self.b.slot(8 * fields.len());
        for (offset, value) in (0..).step_by(8).zip(fields) {
            self.b.store(Access::at(slot, offset), value);
        }
        self.b.call_void(Callee::Local(name.clone()), &[slot]);
        let batch_invariant = self.batch_invariant;
        let generate =
            Box::new(move |target, variants| generate(&routine, target, batch_invariant, variants));
        self.routines.push(RoutineUse { name, variants, generate });
    }
}

fn generate<R: Routine>(
    routine: &R,
    target: Target,
    batch_invariant: bool,
    variants: u32,
) -> Function {
    let (mut b, [slot]) = Builder::new(&routine.name(), [Type::I64]);
    let mut offsets = (0..).step_by(8);
    let load = || b.load(Type::I64, Access::at(slot, offsets.next().unwrap_or(0)));
    let arguments = R::Arguments::from_fields(load);
    let mut e = Emitter::new(b, target, ());
    e.batch_invariant = batch_invariant;
    routine.emit(&mut e, arguments, variants);
    e.b.finish(None)
}
