//! ONNX models from a few lines of text, so that each test shows its whole model.
//!
//! ```text
//! input x f32[n,2]
//! const w f32[2] 1 2
//! y = Loop(count, , x) body=@step axes=[0,1] alpha=0.5 mode='edge' k=$outer
//! z = ml.LabelEncoder(y) keys_floats=[0.5,2] values_strings=['a','b']
//! output y
//! graph step                 (or: function Name; the lines after it are its body)
//! ```

use prost::Message;
use tensorkiln_import::onnx::proto::{self, kind};
use tensorkiln_ir::{Array, DType, Scalar};

/// `f32[2,2] 1 2 3 4`. One value stands for all.
pub fn array(text: &str) -> Array {
    let mut words = text.split_whitespace();
    let (dtype, axes) = split_type(words.next().unwrap());
    let values: Vec<&str> = words.collect();
    let shape: Vec<usize> = axes.iter().map(|size| size.parse().unwrap()).collect();
    assert!(values.len() == 1 || values.len() == shape.iter().product::<usize>(), "{text}");
    Array::from_fn(dtype, shape, |at| match values[at % values.len()] {
        word if dtype.is_float() => Scalar::from_f64(dtype, word.parse().unwrap()),
        word => Scalar::from_i64(dtype, word.parse().unwrap()),
    })
}

fn split_type(text: &str) -> (DType, Vec<&str>) {
    let (name, axes) = text.trim_end_matches(']').split_once('[').unwrap();
    let dtype = DType::ALL.into_iter().find(|dtype| dtype.name() == name).unwrap();
    (dtype, axes.split_terminator(',').collect())
}

pub fn tensor(name: &str, array: &Array) -> proto::Tensor {
    let mut bytes = Vec::new();
    tensorkiln_import::tensors::pb::write(name, array, &mut bytes).unwrap();
    proto::Tensor::decode(&bytes[..]).unwrap()
}

pub fn value_info(name: &str, ty: Option<&str>) -> proto::ValueInfo {
    let axis = |size: &&str| match size.parse() {
        Ok(size) => proto::Axis { size: Some(size), ..Default::default() },
        Err(_) => proto::Axis { size: None, name: (*size).into() },
    };
    let ty = ty.map(|ty| {
        let numeric = ty.replace("text[", "u8[");
        let (dtype, axes) = split_type(&numeric);
        let number = tensor("", &Array::scalar(Scalar::from_i64(dtype, 0))).data_type;
        let element = if numeric == ty { number } else { 8 };
        let shape = Some(proto::Shape { axes: axes.iter().map(axis).collect() });
        proto::Type { tensor: Some(proto::TensorType { element, shape }), ..Default::default() }
    });
    proto::ValueInfo { name: name.into(), ty }
}

type Sections<'a> = Vec<(&'a str, Vec<&'a str>)>;

fn attribute(text: &str, sections: &Sections) -> proto::Attribute {
    let (name, value) = text.split_once('=').unwrap();
    let mut attribute = proto::Attribute { name: name.into(), ..Default::default() };
    if let Some(name) = value.strip_prefix('@') {
        attribute.graph = Some(Box::new(graph(&format!("graph {name}"), sections)));
    } else if let Some(outer) = value.strip_prefix('$') {
        attribute.reference = outer.into();
    } else if value.starts_with('\'') {
        (attribute.kind, attribute.text) = (kind::TEXT, Some(value.trim_matches('\'').into()));
    } else if let Some(list) = value.strip_prefix('[') {
        let items = list.trim_end_matches(']').split_terminator(',');
        if list.starts_with('\'') {
            let text = |item: &str| item.trim_matches('\'').to_owned().into();
            (attribute.kind, attribute.texts) = (kind::TEXTS, Some(items.map(text).collect()));
        } else if list.contains('.') {
            (attribute.kind, attribute.floats) =
                (kind::FLOATS, items.map(|n| n.parse().unwrap()).collect());
        } else {
            (attribute.kind, attribute.ints) =
                (kind::INTS, Some(items.map(|n| n.parse().unwrap()).collect()));
        }
    } else if let Ok(number) = value.parse() {
        (attribute.kind, attribute.int) = (kind::INT, Some(number));
    } else {
        (attribute.kind, attribute.float) = (kind::FLOAT, Some(value.parse().unwrap()));
    }
    attribute
}

fn node(line: &str, sections: &Sections) -> proto::Node {
    let (outputs, rest) = line.split_once(" = ").unwrap();
    let (operator, rest) = rest.split_once('(').unwrap();
    let (inputs, attributes) = rest.split_once(')').unwrap();
    let (domain, op_type) = operator.rsplit_once('.').unwrap_or(("", operator));
    proto::Node {
        inputs: inputs.split_terminator(',').map(|name| name.trim().into()).collect(),
        outputs: outputs.split(' ').map(String::from).collect(),
        op_type: op_type.into(),
        domain: if domain == "ml" { "ai.onnx.ml" } else { domain }.into(),
        attributes: attributes.split_whitespace().map(|text| attribute(text, sections)).collect(),
        ..Default::default()
    }
}

fn graph(title: &str, sections: &Sections) -> proto::Graph {
    let mut graph = proto::Graph::default();
    for line in &sections.iter().find(|(own, _)| *own == title).unwrap().1 {
        match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["input", name, ref ty @ ..] => {
                graph.inputs.push(value_info(name, ty.first().copied()))
            }
            ["const", name, value] => graph.initializers.push(tensor(name, &array(value))),
            ["output", ..] => {
                graph.outputs.extend(line.split(' ').skip(1).map(|n| value_info(n, None)))
            }
            _ => graph.nodes.push(node(line, sections)),
        }
    }
    graph
}

/// Functions are in the domain `local`.
pub fn model(opset: i64, text: &str) -> proto::Model {
    let mut sections: Sections = vec![("", Vec::new())];
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        if line.starts_with("graph ") || line.starts_with("function ") {
            sections.push((line, Vec::new()));
        } else {
            sections.last_mut().unwrap().1.push(line);
        }
    }
    let function = |&(title, _): &(&str, _)| {
        let (name, body) = (title.strip_prefix("function ")?.into(), graph(title, &sections));
        let names =
            |ports: Vec<proto::ValueInfo>| ports.into_iter().map(|port| port.name).collect();
        let (inputs, outputs, nodes) = (names(body.inputs), names(body.outputs), body.nodes);
        Some(proto::Function {
            name,
            domain: "local".into(),
            inputs,
            outputs,
            nodes,
            ..Default::default()
        })
    };
    proto::Model {
        ir_version: 10,
        graph: Some(graph("", &sections)),
        opsets: vec![proto::Opset { domain: String::new(), version: opset }],
        functions: sections.iter().filter_map(function).collect(),
        metadata: Vec::new(),
    }
}
