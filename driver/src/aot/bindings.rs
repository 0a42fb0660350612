//! A safe Rust interface to an object with embedded params, for a crate that builds its model.
//!
//! `template.rs.in` is what all models share. This writes the items that name a model's tensors.

use std::collections::HashSet;

use tensorkiln_ir::{DType, Dim, Program, Result, TensorType, bail};

/// Rust's keywords, of every edition.
const KEYWORDS: &str = "abstract as async await become box break const continue crate do dyn else \
    enum extern false final fn for gen if impl in let loop macro match mod move mut override priv \
    pub ref return self static struct super trait true try type typeof unsafe unsized use virtual \
    where while yield";

/// Types that Rust lacks, or whose bytes it restricts, are passed as their bits.
fn element(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "u8",
        DType::F16 | DType::BF16 => "u16",
        _ => dtype.name(),
    }
}

/// A distinct name of a field for each of `names`. `kind` starts one that cannot stand alone.
fn fields<'a>(kind: &str, names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut taken = HashSet::new();
    let field = |(position, name): (usize, &str)| {
        let words =
            name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let mut field = Vec::from_iter(words).join("_").to_ascii_lowercase();
        if field.is_empty() {
            field = format!("{kind}_{position}");
        } else if field.starts_with(|c: char| c.is_ascii_digit()) {
            field = format!("{kind}_{field}");
        } else if KEYWORDS.split_whitespace().any(|keyword| keyword == field) {
            field.push('_');
        }
        while !taken.insert(field.clone()) {
            field += &format!("_{position}");
        }
        field
    };
    names.enumerate().map(field).collect()
}

/// An input or an output.
struct Port<'a> {
    position: usize,
    field: String,
    element: &'static str,
    ty: &'a TensorType,
    /// Its name and type, fit for a comment.
    doc: String,
}

fn ports<'a>(kind: &str, ports: &'a [(String, TensorType)]) -> Vec<Port<'a>> {
    let fields = fields(kind, ports.iter().map(|(name, _)| &**name));
    let ports = ports.iter().zip(fields).enumerate().map(|(position, ((name, ty), field))| {
        let doc = commented(&format!("{name:?}: {ty}"));
        Port { position, field, element: element(ty.dtype), ty, doc }
    });
    ports.collect()
}

/// `text` on one line, as code in Markdown, and with no mark of the template.
fn commented(text: &str) -> String {
    let plain = |c: char| match c {
        '`' | '@' => c.escape_unicode().to_string(),
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    format!("`{}`", String::from_iter(text.chars().map(plain)))
}

fn each(ports: &[Port], text: impl Fn(&Port) -> String) -> String {
    ports.iter().map(text).collect()
}

pub(super) fn text(program: &Program, name: &str) -> Result<String> {
    if let Some(call) = program.host_calls.first() {
        bail!(
            Unsupported,
            "the model calls the EnvFunc {:?}, and a build script's interface has none\n  help: \
             write its files with `Build::write`, and load them with `BuiltModel`",
            call.name
        );
    }
    let signature = &program.signature;
    let (inputs, outputs) =
        (ports("input", &signature.inputs), ports("output", &signature.outputs));
    let sizes = fields("size", signature.sizes.iter().map(|size| size.name()));
    let size = |dim: &Dim| match signature.sizes.iter().position(|it| Some(it) == dim.as_symbol()) {
        Some(position) => format!("dims[{position}]"),
        None => dim.to_string(),
    };
    let size_fields = sizes.iter().zip(&signature.sizes);
    let size_fields = size_fields.map(|(field, size)| {
        format!("    /// {}\n    pub {field}: usize,\n", commented(size.name()))
    });
    let declare =
        |port: &Port, ty: String| format!("    /// {}\n    pub {}: {ty},\n", port.doc, port.field);
    let input = |Port { field, ty, .. }: &Port| {
        let shape = Vec::from_iter(ty.shape.iter().map(size)).join(", ");
        format!(
            "        input(inputs.{field}, &[{shape}], \"the input {field} has the wrong length\")?,\n"
        )
    };
    let buffer = |Port { position, field, .. }: &Port| {
        let message = format!("the output {field} has the wrong length");
        format!(
            "            buffer(outputs.{field}, &output_shape({position}, dims), {message:?})?,\n"
        )
    };
    let parameters =
        each(&inputs, |it| format!("{}: &[{}], ", positional("input", it), it.element))
            + &each(&outputs, |it| {
                format!("{}: &mut [{}], ", positional("output", it), it.element)
            });

    // An output whose size depends on data cannot go in the caller's buffer.
    let is_late = outputs.iter().any(|port| port.ty.shape.iter().any(Dim::is_late));
    let buffers = if is_late { "" } else { include_str!("template_buffers.rs.in") };
    let code =
        [include_str!("template.rs.in"), buffers, include_str!("template_pool.rs.in")].join("\n");
    let replacements = [
        ("@name@", name.to_owned()),
        ("@dims@", sizes.len().to_string()),
        ("@input_count@", inputs.len().to_string()),
        ("@output_count@", outputs.len().to_string()),
        ("@random@", program.is_random.to_string()),
        ("@size_fields@", size_fields.collect()),
        ("@sizes@", sizes.iter().map(|field| format!("size(self.{field}), ")).collect()),
        ("@input_lifetime@", if inputs.is_empty() { "" } else { "<'a>" }.to_owned()),
        ("@input_fields@", each(&inputs, |it| declare(it, format!("&'a [{}]", it.element)))),
        ("@inputs@", each(&inputs, input)),
        ("@output_fields@", each(&outputs, |it| declare(it, format!("Tensor<{}>", it.element)))),
        ("@element_bytes@", each(&outputs, |it| format!("{}, ", it.ty.dtype.size()))),
        (
            "@outputs@",
            each(&outputs, |it| {
                format!("            {}: Tensor::new(&mut made[{}])?,\n", it.field, it.position)
            }),
        ),
        ("@output_lifetime@", if outputs.is_empty() { "" } else { "<'a>" }.to_owned()),
        ("@buffer_fields@", each(&outputs, |it| declare(it, format!("&'a mut [{}]", it.element)))),
        ("@buffers@", each(&outputs, buffer)),
        ("@parameters@", parameters),
        (
            "@input_arguments@",
            each(&inputs, |it| format!("{}: {}, ", it.field, positional("input", it))),
        ),
        (
            "@output_arguments@",
            each(&outputs, |it| format!("{}: {}, ", it.field, positional("output", it))),
        ),
    ];
    let code = replacements.iter().fold(code, |code, (mark, text)| code.replace(mark, text));
    let code = code + &super::legend::in_rust(signature);
    // An included file can have no attributes of its own, and a crate may use any part of this.
    Ok(format!(
        "// The interface of the model `{name}`, written by tensorkiln.\n\npub use generated::*;\n\n\
         #[allow(dead_code, unused, unsafe_code, clippy::all, clippy::pedantic)]\nmod generated {{\n\n{code}\n}}\n"
    ))
}

fn positional(kind: &str, port: &Port) -> String {
    format!("{kind}{}", port.position)
}

#[test]
fn any_names_become_distinct_fields() {
    let names =
        ["input_ids", "onnx::Add_3", "type", "7", "", "数", "Input.IDs", "input_ids_6", "Self"];
    let wanted = [
        "input_ids",
        "onnx_add_3",
        "type_",
        "input_7",
        "input_4",
        "input_5",
        "input_ids_6",
        "input_ids_6_7",
        "self_",
    ];
    assert_eq!(fields("input", names.into_iter()), wanted);
}
