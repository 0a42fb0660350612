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

#[derive(Clone, Tree)]
struct Dense {
    weight: Tensor,
    bias: Option<Tensor>,
}

fn dense(bias: Option<Tensor>) -> Vec<Dense> {
    vec![Dense { weight: Tensor::from([[1u8, 2, 3]]), bias }]
}

#[test]
fn a_saved_tree_is_named_by_paths_and_checked_when_read() {
    let folder = tempfile::tempdir().unwrap();
    let (path, tree) = (folder.path().join("weights"), dense(Some(Tensor::from([0.5f64]) * 2)));
    save_tree(&tree, &path).unwrap();
    let read = load_tree(&tree, &path).unwrap();
    assert_eq!(read[0].bias.as_ref().unwrap().to_vec::<f64>().unwrap(), [1.0]);
    assert_eq!(
        load_tree(&dense(None), &path).unwrap()[0].weight.to_vec::<u8>().unwrap(),
        [1, 2, 3]
    );
    let misshapen = failure(load_tree(&dense(Some(Tensor::from([0.0f64; 2]))), &path));
    assert!(
        misshapen.ends_with(r#"weights: tensor "tree[0].bias" is f64[1], but must be f64[2]"#),
        "{misshapen}"
    );
    assert!(
        failure(load_tree(&[dense(None), dense(None)].concat(), &path))
            .ends_with(r#"it has no tensor "tree[1].weight""#)
    );
    // A failed save leaves the file as it was, and what was read does not depend on it.
    assert!(
        failure(save_tree(&dense(Some(Tensor::from([0.0f64]).reshape([2]))), &path))
            .starts_with("tree[0].bias")
    );
    assert!(
        load_tree(&tree, &path).is_ok() && std::fs::read_dir(folder.path()).unwrap().count() == 1
    );
    std::fs::write(&path, b"cut").unwrap();
    assert!(failure(load_tree(&tree, &path)).contains("not a safetensors file"));
    assert_eq!(read[0].weight.to_vec::<u8>().unwrap(), [1, 2, 3]);
}

#[test]
fn trees_pair_up_only_by_equal_paths() {
    let message =
        failure(zip_tensors(&dense(None), &dense(Some(Tensor::scalar(0u8))), |a, b| a + b));
    assert_eq!(
        message,
        "the trees differ: where the first has no more tensors, the second has tree[0].bias"
    );
}
