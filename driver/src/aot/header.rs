//! The C header of a build, which documents its inputs, outputs and sizes.

use tensorkiln_ir::program::Place;
use tensorkiln_ir::{Program, TensorType};

use super::interface::REFUSALS;
use super::legend;
use super::params::Placement;
use super::request::Request;
use super::variants::Variant;

/// `text` such that nothing in it can end a C comment, start one, or form a trigraph.
fn commented(text: &str) -> String {
    let printable =
        text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() });
    printable
        .collect::<String>()
        .replace("*/", "*\\/")
        .replace("/*", "/\\*")
        .replace("??/", "?\\?/")
}

fn section(title: &str, entries: impl Iterator<Item = String>) -> String {
    let lines: String = entries
        .enumerate()
        .map(|(at, entry)| format!(" *   [{at}] {}\n", commented(&entry)))
        .collect();
    if lines.is_empty() { lines } else { format!(" *\n * {title}:\n{lines}") }
}

fn summary(program: &Program) -> String {
    let signature = &program.signature;
    let port = |(name, ty): &(String, TensorType)| format!("{name:?}: {ty}");
    let outputs = signature.outputs.iter().enumerate().map(|(position, output)| {
        let state = signature.states.iter().find(|state| state.output == position);
        match state {
            Some(state) => format!(
                "{}; the next value of input {}, and may be the same memory",
                port(output),
                state.input
            ),
            None if output.1.shape.iter().any(|dim| dim.is_late()) => {
                format!(
                    "{}; its size depends on data, so it comes from tk_host.allocate",
                    port(output)
                )
            }
            None => port(output),
        }
    });
    let allocates =
        program.buffers.values().any(|buffer| matches!(buffer.place, Place::Allocated(_)));
    [
        section("Inputs", signature.inputs.iter().map(port)),
        section("Outputs", outputs),
        section("Sizes, in dims", signature.sizes.iter().map(|size| format!("{:?}", size.name()))),
        section(
            "EnvFuncs, which need tk_host.call",
            program.host_calls.iter().map(|call| format!("{:?}", call.name)),
        ),
        if allocates {
            " *\n * Some sizes depend on data: a call needs tk_host.allocate and tk_host.release.\n"
        } else {
            ""
        }
        .to_owned(),
        match program.is_random {
            true => {
                " *\n * It draws random numbers: give each call a new tk_host.key.\n".to_owned()
            }
            false => String::new(),
        },
    ]
    .concat()
}

pub(super) fn text(
    request: &Request,
    (program, variants): (&Program, &[Variant]),
    placement: &Placement,
) -> String {
    let signature = &program.signature;
    let refusals = REFUSALS.iter().zip(1..).map(|((name, message), number)| {
        format!("#define TK_ERROR_{name} (-{number}) /* {message} */")
    });
    let params = match request.embed {
        true => "NULL for those inside the object; params_bytes is then not read".to_owned(),
        false => format!(
            "the contents of {}.params, aligned to 64 bytes, as mmap gives them",
            request.name
        ),
    };
    let text = include_str!("template.h")
        .replace("@name@", request.name)
        .replace("@NAME@", &request.name.to_ascii_uppercase())
        .replace("@target@", &request.machine.triple.to_string())
        .replace("@isa@", &Vec::from_iter(variants.iter().map(|it| it.isa.name())).join(", "))
        .replace("@refusals@", &refusals.collect::<Vec<_>>().join("\n"))
        .replace("@inputs@", &signature.inputs.len().to_string())
        .replace("@outputs@", &signature.outputs.len().to_string())
        .replace("@dims@", &signature.sizes.len().to_string())
        .replace("@params_bytes@", &placement.header.length.to_string())
        .replace("@params@", &params);
    // Last, since these hold the user's text, which may look like a mark.
    let (before, after) = text.split_once("@legend@").unwrap_or((&text, ""));
    before.replace("@summary@", &summary(program)) + &legend::in_c(request.name, signature) + after
}
