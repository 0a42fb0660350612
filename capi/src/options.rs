//! `tk_options`. Keys and values are text, so that a new option needs no new symbol.

use std::ffi::c_char;

use tensorkiln::{Error, Options, Result};

use crate::boundary::{Out, Status, free, give, guard, required, text};

const CACHE_BYTES: u64 = 256 << 20;

fn with(options: Options, key: &str, value: &str) -> Result<Options> {
    let unfit = |wanted| Error::new(format!("the option {key} takes {wanted}, not {value:?}"));
    let number = || value.parse::<usize>().map_err(|_| unfit("a whole number"));
    let switch = || value.parse::<bool>().map_err(|_| unfit("true or false"));
    Ok(match key {
        "backend" => options.backend(value.parse()?),
        "threads" => options.threads(number()?),
        "strict" => options.strict(switch()?),
        "flush_denormals" => options.flush_denormals(switch()?),
        "max_isa" => options.max_isa(value),
        "max_arena_bytes" => options.max_arena_bytes(number()?),
        "keep_arena_bytes" => options.keep_arena_bytes(number()?),
        "cache" => options.cache(value, CACHE_BYTES),
        _ if let Some(name) = key.strip_prefix("dim.") => options.dim(name, number()?),
        _ => bail!("there is no option {key:?}; tensorkiln.h lists them"),
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_options_new(out: Out<Option<Box<Options>>>) -> Status {
    give(out, || Ok(Options::new()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_options_set(
    options: Option<&mut Options>,
    key: *const c_char,
    value: *const c_char,
) -> Status {
    guard(|| {
        let options = required(options, "options")?;
        // SAFETY: the header asks for text.
        let (key, value) = unsafe { (text(key, "key")?, text(value, "value")?) };
        *options = with(options.clone(), key, value)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_options_free(options: Option<Box<Options>>) {
    free(options);
}
