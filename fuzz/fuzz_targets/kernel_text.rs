//! The text of the kernel IR. A valid module must print as text that reads back the same.

#![no_main]

use tensorkiln_ir::kernel::Module;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(module) = text.parse::<Module>().ok().filter(|module| module.verify().is_ok()) {
        let printed = module.to_string();
        assert_eq!(printed.parse::<Module>().unwrap().to_string(), printed);
    }
});
