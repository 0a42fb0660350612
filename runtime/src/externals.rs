//! The functions outside its own module that generated code may call.

macro_rules! c_functions {
    ($($name:ident)*) => {
        fn c_function(name: &str) -> Option<*const u8> {
            // Only their addresses are taken, so their signatures are left out.
            #[allow(clashing_extern_declarations)]
            unsafe extern "C" {
                $(fn $name();)*
            }
            match name {
                $(stringify!($name) => Some($name as *const u8),)*
                _ => None,
            }
        }
    };
}

c_functions! {
    memcpy memmove memset
    acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor fma
    fmod log log10 log1p log2 nearbyint pow rint round sin sinh sqrt tan tanh trunc
    acosf acoshf asinf asinhf atanf atan2f atanhf cbrtf ceilf cosf coshf erff erfcf expf exp2f
    expm1f floorf fmaf fmodf logf log10f log1pf log2f nearbyintf powf rintf roundf sinf sinhf
    sqrtf tanf tanhf truncf
}

/// MinGW's own reduce their argument by too few digits of pi.
#[cfg(all(windows, target_env = "gnu"))]
fn circular(name: &str) -> Option<*const u8> {
    macro_rules! choose {
        ($($function:ident: $ty:ty),*) => {$(
            extern "C" fn $function(x: $ty) -> $ty {
                libm::$function(x)
            }
            if name == stringify!($function) {
                return Some($function as *const u8);
            }
        )*};
    }
    choose!(sin: f64, cos: f64, tan: f64, sinf: f32, cosf: f32, tanf: f32);
    None
}

/// The address of a function of the C library.
pub fn resolve_external(name: &str) -> Option<*const u8> {
    /// In process, the runtime asks the processor itself.
    extern "C" fn no_capabilities(_key: u64) -> u64 {
        0
    }
    match name {
        "getauxval" => Some(no_capabilities as *const u8),
        // LLVM's code for Windows calls one of these before it takes more than a page of stack.
        #[cfg(all(windows, target_arch = "x86_64"))]
        "__chkstk" | "___chkstk_ms" => {
            unsafe extern "C" {
                #[cfg_attr(target_env = "msvc", link_name = "__chkstk")]
                fn ___chkstk_ms();
            }
            Some(___chkstk_ms as *const u8)
        }
        #[cfg(all(windows, target_env = "gnu"))]
        "sin" | "cos" | "tan" | "sinf" | "cosf" | "tanf" => circular(name),
        _ => c_function(name),
    }
}
