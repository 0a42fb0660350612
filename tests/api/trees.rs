//! Deriving, flattening and rebuilding trees.

use std::collections::HashMap;

use tensorkiln::*;

use crate::{failure, floats, vector};

#[derive(Clone, Debug, Tree)]
struct Layer<T> {
    weight: T,
    bias: Option<Tensor>,
    r#type: Activation,
}

#[derive(Clone, Debug, Tree)]
enum Activation {
    None,
    Scale(f32),
    Shift { by: Tensor },
}

#[derive(Clone, Debug, Tree)]
struct Network {
    layers: Vec<Layer<Tensor>>,
    extras: HashMap<String, [Tensor; 1]>,
}

fn network(last: Activation) -> Network {
    let layer = |r#type| Layer { weight: vector(&[2.0]), bias: Some(vector(&[1.0])), r#type };
    let extras =
        [("b", 8.0), ("a", 7.0)].map(|(name, value)| (name.to_owned(), [vector(&[value])]));
    Network {
        layers: vec![layer(Activation::None), layer(Activation::Scale(3.0)), layer(last)],
        extras: extras.into(),
    }
}

#[test]
fn tensors_are_listed_depth_first_and_errors_name_the_path() {
    let tree = network(Activation::Shift { by: vector(&[5.0]) });
    let handles: Vec<Tensor> = flatten(&tree).into_iter().cloned().collect();
    assert_eq!(
        handles.iter().flat_map(floats).collect::<Vec<_>>(),
        [2.0, 1.0, 2.0, 1.0, 2.0, 1.0, 5.0, 7.0, 8.0]
    );
    for (given, path) in
        [(5, "layers[2].bias: "), (6, "layers[2].type.by: "), (8, "extras[\"b\"][0]: ")]
    {
        let error = failure(Parser::new(handles[..given].to_vec(), &[]).finish_with(&tree));
        assert!(error.starts_with(path), "{error}");
    }
    assert!(
        failure(Parser::new(handles.clone(), &[]).finish_with(&tree.layers))
            .contains("left over: 2 of the 9")
    );
    let mut parser = Parser::new(handles, &[]);
    assert!(parser.parse_array(&TensorType::new(DType::F32, [Dim::named("any")])).is_ok());
    assert!(
        failure(parser.parse_array(&TensorType::new(DType::F32, [2])))
            .contains("f32[2] is expected")
    );
}

#[test]
fn a_result_has_the_structure_of_its_template() -> Result<()> {
    let double = try_jit(|tree: &Network| map_tensors(tree, |x| x * 2));
    let doubled = double.call(&network(Activation::Scale(0.5)))?;
    assert!(matches!(doubled.layers[2].r#type, Activation::Scale(0.5)));
    assert_eq!(floats(&doubled.extras["a"][0]), [14.0]);
    double.call(&network(Activation::Scale(0.5)))?;
    assert_eq!(double.recapture_count(), 0);
    double.call(&network(Activation::None))?;
    assert_eq!(
        double.recapture_reason().unwrap(),
        "layers[2].type changed from \"Scale\" to \"None\""
    );
    assert_eq!(double.take_graph()?.inputs()[5].name(), "layers[2].bias");
    Ok(())
}
