//! `tk_env_func`.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use tensorkiln::{Any, EnvFunc, Error, Result, TensorType};

use crate::any::{CAny, Value};
use crate::boundary::{Foreign, Out, Release, Status, free, give, guard, required, text};
use crate::types::Storage;

const PURE: u64 = 1;
const OVERRIDE: u64 = 2;

type Callback =
    unsafe extern "C" fn(*mut c_void, *const CAny, usize, &mut Option<Box<Value>>) -> Status;

/// `tk_env_func_definition`.
#[repr(C)]
struct Definition {
    size: usize,
    name: *const c_char,
    function: Option<Callback>,
    results: Option<Callback>,
    context: *mut c_void,
    release: Release,
    flags: u64,
}

fn call_back(callback: Callback, foreign: &Foreign, args: &[Any]) -> Result<Any> {
    let (mut storage, mut result) = (Storage::default(), None);
    let shown = CAny::show_all(args, &mut storage)?;
    // SAFETY: C gave the callback with this context, and `storage` holds the arguments.
    match unsafe { callback(foreign.context, shown, args.len(), &mut result) } {
        Some(failure) => Err(Error::of(failure.kind, failure.message.to_string_lossy())),
        None => Ok(result.map_or(Any::None, |value| value.any)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_env_func_register(definition: *const Definition) -> Status {
    guard(|| {
        // SAFETY: it starts with its size, and is that long.
        let definition = unsafe {
            let size = *required(definition.cast::<usize>().as_ref(), "definition")?;
            ensure!(
                size >= size_of::<Definition>(),
                "the definition's size is not set to its sizeof"
            );
            &*definition
        };
        let &Definition { name, function, results, context, release, flags, .. } = definition;
        let foreign = Arc::new(Foreign { context, release });
        ensure!(flags & !(PURE | OVERRIDE) == 0, "{flags:#x} has a flag that is not known");
        // SAFETY: the header asks for text.
        let (name, function, own) =
            (unsafe { text(name, "name") }?, required(function, "function")?, foreign.clone());
        let mut builder = EnvFunc::define(name, move |args| call_back(function, &own, args));
        if let Some(results) = results {
            builder = builder.results(move |args| match call_back(results, &foreign, args)? {
                Any::None => Ok(Vec::new()),
                Any::List(types) => types.iter().map(TensorType::try_from).collect(),
                one => Ok(vec![TensorType::try_from(&one)?]),
            });
        }
        builder = if flags & PURE != 0 { builder.pure() } else { builder };
        builder = if flags & OVERRIDE != 0 { builder.overriding() } else { builder };
        builder.register().map(drop)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_env_func_get(
    name: *const c_char,
    out: Out<Option<Box<EnvFunc>>>,
) -> Status {
    // SAFETY: the header asks for text.
    give(out, || EnvFunc::get(unsafe { text(name, "name") }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_env_func_call(
    function: Option<&EnvFunc>,
    args: *const CAny,
    count: usize,
    out: Out<Option<Box<Value>>>,
) -> Status {
    give(out, || {
        Value::new(
            // SAFETY: the header asks for this many arguments.
            required(function, "function")?.call(&unsafe { CAny::read_all(args, count, 0) }?)?,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_env_func_free(function: Option<Box<EnvFunc>>) {
    free(function);
}
