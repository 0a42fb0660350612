//! The error for a call that failed: the program's fixed message, with the numbers of this call.

use tensorkiln_ir::abi::{Evidence, Finding};
use tensorkiln_ir::{Error, ErrorKind};

use crate::Executable;

fn in_words(Evidence { finding, numbers: [a, b] }: Evidence) -> Option<String> {
    Some(match finding {
        Finding::Nothing | Finding::TooLarge => return None,
        // Such a guard compares truth values, such as which rank a tensor has.
        Finding::Unequal if a | b == 1 => return None,
        Finding::Unequal => format!("{a} is not {b}"),
        Finding::Greater if a == 0 => format!("{b} is negative"),
        Finding::Greater => format!("{a} is more than {b}"),
        Finding::NoBroadcast if b == 1 => format!("{a} is not 1"),
        Finding::NoBroadcast => format!("{a} is neither 1 nor {b}"),
        Finding::Outside if a < 0 => format!("{a} is negative"),
        Finding::Outside => format!("{a} is more than {b}"),
        Finding::Index => format!("it is {a}, and the axis has size {b}"),
    })
}

impl Executable {
    /// The error for `status`, from a call with these values for the signature's sizes.
    #[cold]
    pub(crate) fn explain(&self, status: i32, evidence: Evidence, sizes: &[i64]) -> Error {
        if evidence.finding == Finding::Nothing {
            return self.fault(status);
        }
        let mut message = self.fault(status).to_string();
        let named = self.signature().sizes.iter().map(ToString::to_string).zip(sizes);
        let mentioned = named.filter(|(name, _)| message.contains(name));
        let values: Vec<String> =
            mentioned.map(|(name, value)| format!("{name} = {value}")).collect();
        message.extend(in_words(evidence).map(|finding| format!(": {finding}")));
        if !values.is_empty() {
            message += &format!(" ({})", values.join(", "));
        }
        match evidence.finding {
            Finding::Index => Error::of(ErrorKind::IndexOutOfRange, message),
            _ => Error::of(ErrorKind::CheckFailed, message),
        }
    }
}
