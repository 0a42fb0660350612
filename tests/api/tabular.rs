//! A model of trees with text going in and coming out.

use tensorkiln::*;

use crate::onnx::bytes;
use crate::{failure, floats};

/// A red thing is `=big` unless its size is at most 1.5. Any other is `small`.
pub const PIPELINE: &str = r#"input colour text[n,1]
    input size_cm f32[n,1]
    hot = ml.OneHotEncoder(colour) cats_strings=['red','grün']
    flat = Flatten(hot)
    x = Concat(flat, size_cm) axis=1
    label scores = ml.TreeEnsembleClassifier(x) classlabels_strings=['small','=big'] nodes_treeids=[0,0,0,0,0] nodes_nodeids=[0,1,2,3,4] nodes_featureids=[0,0,2,0,0] nodes_modes=['BRANCH_LEQ','LEAF','BRANCH_LEQ','LEAF','LEAF'] nodes_values=[0.5,0,1.5,0,0] nodes_truenodeids=[1,0,3,0,0] nodes_falsenodeids=[2,0,4,0,0] class_treeids=[0,0,0] class_nodeids=[1,3,4] class_ids=[0,0,0] class_weights=[0.0,0.25,0.75]
    p = ml.ZipMap(scores) classlabels_strings=['small','=big']
    output label p"#;

fn check_ports(
    inputs: &[Port],
    outputs: &[Port],
    call: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<()> {
    assert_eq!(inputs[0].to_string(), "colour: i64[n, 1] (text)");
    assert_eq!(inputs[0].texts().unwrap()[..4], ["small", "=big", "red", "grün"]);
    let colours = inputs[0].encode(["red", "red", "grün", "teal"], &[4, 1])?;
    let results = call(&[colours, Tensor::from([[1.0f32], [2.0], [2.0], [2.0]])])?;
    assert_eq!(outputs[0].decode(&results[0])?, ["small", "=big", "small", "small"]);
    assert_eq!(outputs[1].labels().unwrap(), ["small", "=big"].map(|it| Label::Text(it.into())));
    assert_eq!(floats(&results[1]), [0.75, 0.25, 0.25, 0.75, 1.0, 0.0, 1.0, 0.0]);
    Ok(())
}

fn check(graph: Graph) -> Result<()> {
    let f = CompiledFunction::from_graph(graph)?;
    check_ports(f.inputs(), f.outputs(), |inputs| f.call(inputs))
}

#[test]
fn text_is_looked_up_at_the_edge_and_survives_saving() -> Result<()> {
    let graph = Graph::from_bytes(bytes(PIPELINE))?;
    assert!(failure(graph.inputs()[1].encode(["red"], &[1, 1])).contains("is not text"));
    assert!(
        failure(graph.inputs()[0].encode(["red"], &[2, 1])).contains("1 texts cannot have shape")
    );
    assert!(failure(graph.outputs()[0].decode(&Tensor::from([-1i64]))).contains("has the code -1"));
    check(Graph::from_bytes(graph.to_bytes()?)?)?;
    check(Graph::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/version1_forest.tkg"))?)?;
    check(graph)
}

#[test]
fn the_runner_takes_trees() -> Result<()> {
    let f = CompiledFunction::from_graph(Graph::from_bytes(bytes(
        &PIPELINE.replace("'grün']", "'grün'] zeros=0"),
    ))?)?;
    let (mut runner, mut label, mut shares) = (f.runner(&[("n", 1)])?, [0i64], [0.0f32; 2]);
    let mut run = |colour: &str| {
        let code = [f.inputs()[0].code(colour).unwrap()];
        let inputs = [TensorView::new(&code, &[1, 1]), TensorView::new(&[2.0f32], &[1, 1])];
        runner.run(&inputs, &mut [OutputBuffer::new(&mut label), OutputBuffer::new(&mut shares)])
    };
    assert!(failure(run("teal")).contains("none of the categories that the model knows"));
    run("red")?;
    assert_eq!((label, shares), ([1], [0.25, 0.75]));
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn an_object_keeps_the_codes_and_the_labels() -> Result<()> {
    let folder = tempfile::tempdir()?;
    Build::new("net").write(&Graph::from_bytes(bytes(PIPELINE))?, folder.path())?;
    let header = std::fs::read_to_string(folder.path().join("net.h"))?;
    for line in [
        r#"/* 3 */ "gr\303\274n","#,
        "#define NET_OUTPUT_1_LABELS",
        "These are text: input 0, output 0.",
    ] {
        assert!(header.contains(line), "{line} is not in {header}");
    }
    // SAFETY: the files are our own.
    let model = unsafe { BuiltModel::load(folder.path().join("net.o"), Options::new()) }?;
    let call = |inputs: &[Tensor]| model.call(&[inputs[0].view()?, inputs[1].view()?]);
    check_ports(model.inputs(), model.outputs(), call)
}
