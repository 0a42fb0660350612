//! A safe Rust interface to an object with embedded params, for a crate that builds its model.

use tensorkiln_ir::{DType, Dim, Program, TensorType};

/// Types that Rust lacks, or whose bytes it restricts, are passed as their bits.
fn element(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "u8",
        DType::F16 | DType::BF16 => "u16",
        _ => dtype.name(),
    }
}

pub(super) fn text(program: &Program, name: &str) -> String {
    let signature = &program.signature;
    let (mut docs, mut parameters, mut checks) = (String::new(), String::new(), String::new());
    let mut describe = |argument: &str, (name, ty): &(String, TensorType), reference: &str| {
        docs += &format!(
            "/// - `{argument}`: `{}`\n",
            format!("{name:?}: {ty}").replace(char::is_control, " ")
        );
        parameters += &format!("{argument}: {reference}[{}], ", element(ty.dtype));
    };
    let size =
        |dim: &Dim| match signature.sizes.iter().position(|size| Some(size) == dim.as_symbol()) {
            Some(position) => format!("dims[{position}]"),
            None => dim.to_string(),
        };
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for (position, input) in signature.inputs.iter().enumerate() {
        describe(&format!("input{position}"), input, "&");
        let shape = input.1.shape.iter().map(size).collect::<Vec<_>>().join(", ");
        checks += &format!(
            "    check(input{position}.len(), &[{shape}], \"input{position} has the wrong length\")?;\n"
        );
        inputs.push(format!("input{position}.as_ptr().cast()"));
    }
    for (position, output) in signature.outputs.iter().enumerate() {
        describe(&format!("output{position}"), output, "&mut ");
        checks += &format!(
            "    check(output{position}.len(), &output_shape({position}, dims), \"output{position} has the wrong length\")?;\n"
        );
        outputs.push(format!("output{position}.as_mut_ptr().cast()"));
    }
    let sizes: Vec<_> = signature.sizes.iter().map(|size| size.name()).collect();
    include_str!("template.rs.in")
        .replace("@name@", name)
        .replace("@dims@", &sizes.len().to_string())
        .replace("@random@", &program.is_random.to_string())
        .replace("@parameters@", &parameters)
        .replace("@checks@", &checks)
        .replace("@inputs@", &inputs.join(", "))
        .replace("@outputs@", &outputs.join(", "))
        // Last, since it holds the user's text.
        .replace("@docs@", &format!("/// - `dims`: the values of `{sizes:?}`\n{docs}"))
}
