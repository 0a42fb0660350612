//! Trees, and the text and maps around them. `tests/onnx/tabular.py` has the cases that ONNX Runtime answers.

use tensorkiln_import::onnx::{Options, proto};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{Array, Label};

use super::{array, assert_says, check, check_fault, check_model, import, load, model, refusal};

/// `x <= 1` gives 10, and else `x <= 2` gives 20 and the rest 30.
const TREE: &str = "input x f32[n,1]
    y = ml.TreeEnsembleRegressor(x) nodes_treeids=[0,0,0,0,0] nodes_nodeids=[0,1,2,3,4] nodes_featureids=[0,0,0,0,0] \
        nodes_modes=['BRANCH_LEQ','LEAF','BRANCH_LEQ','LEAF','LEAF'] nodes_values=[1.0,0,2,0,0] \
        nodes_truenodeids=[1,0,3,0,0] nodes_falsenodeids=[2,0,4,0,0] \
        target_treeids=[0,0,0] target_nodeids=[1,3,4] target_ids=[0,0,0] target_weights=[10.0,20,30]
    output y";

#[test]
fn each_mode_is_exact_at_any_threshold_and_only_the_flag_steers_nan() {
    let numbers = [
        f32::NEG_INFINITY,
        f32::MIN,
        -1.5,
        -1e-45,
        -0.0,
        0.0,
        1e-45,
        0.1,
        f32::MAX,
        f32::INFINITY,
        f32::NAN,
    ];
    let x = Vec::from_iter(numbers.iter().flat_map(|it| [it.next_down(), *it, it.next_up()]));
    type Comparison = fn(&f32, &f32) -> bool;
    let modes: [(&str, Comparison); 6] = [
        ("LEQ", f32::le),
        ("LT", f32::lt),
        ("GTE", f32::ge),
        ("GT", f32::gt),
        ("EQ", f32::eq),
        ("NEQ", f32::ne),
    ];
    let input = [Array::from_vec(x.clone(), &[x.len(), 1]).unwrap()];
    for (mode, holds) in modes {
        for (threshold, flag) in numbers.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
            let text = TREE
                .replacen("LEQ", mode, 1)
                .replace(
                    "[1.0,0,2,0,0]",
                    &format!(
                        "[{threshold:?},0.0,0,0,0] nodes_missing_value_tracks_true=[{flag},0,0,0,0]"
                    ),
                )
                .replace("20,30", "0,0");
            let want = x.iter().map(|x| if x.is_nan() { flag == 1 } else { holds(x, &threshold) });
            let got = interpret(&load(21, &text), &input).unwrap()[0].to_vec::<f32>().unwrap();
            assert!(got.iter().map(|&y| y == 10.0).eq(want), "{mode} {threshold} {flag}: {got:?}");
        }
    }
}

#[test]
fn a_chain_of_equalities_is_a_set_and_ids_may_come_in_any_order() {
    let chain = TREE.replace("LEQ", "EQ").replace("[1,0,3,0,0]", "[1,0,1,0,0]");
    check(21, &chain, &["f32[6,1] 0 1 1.5 2 3 NaN"], &["f32[6,1] 30 10 30 10 30 30"]);
    let shuffled = "input x f32[n,1]
        y = ml.TreeEnsembleRegressor(x) nodes_treeids=[7,7,7] nodes_nodeids=[90,5,-3] nodes_featureids=[0,0,0] \
            nodes_modes=['LEAF','BRANCH_LT','LEAF'] nodes_values=[0.0,1,0] nodes_truenodeids=[0,-3,0] nodes_falsenodeids=[0,90,0] \
            target_treeids=[7,7,7] target_nodeids=[90,-3,90] target_ids=[0,0,0] target_weights=[1.0,2,4]
        output y";
    check(21, shuffled, &["f32[2,1] 0 1"], &["f32[2,1] 2 5"]);
}

#[test]
fn a_broken_tree_is_refused_with_its_cause() {
    for (right, wrong, cause) in [
        ("[1,0,3,0,0]", "[1,0,0,0,0]", "a tree cannot have a cycle"),
        ("[1,0,3,0,0]", "[1,0,2,0,0]", "node 2 of tree 0 leads back to itself"),
        ("[2,0,4,0,0]", "[2,0,9,0,0]", "node 2 of tree 0 has the child 9, which does not exist"),
        ("featureids=[0,0,0", "featureids=[0,0,1", "the trees read column 1, but a row has 1"),
        ("featureids=[0,0,0", "featureids=[0,0,-1", "node 2 of tree 0 reads column -1"),
        ("[0,1,2,3,4]", "[0,1,2,3]", "nodes_nodeids has 4 values, but nodes_modes has 5"),
        ("[0,1,2,3,4]", "[0,1,2,3,3]", "two nodes with the id 3"),
        ("[10.0,20,30]", "[10.0,20]", "target_treeids has 3 values, but target_weights has 2"),
        ("target_ids=[0,0,0]", "target_ids=[0,0,1]", "target_ids holds 1, which is out of range"),
        ("[1,3,4]", "[1,3,8]", "node 8 of tree 0, which does not exist"),
        ("'LEAF']", "'TWIG']", "nodes_modes cannot hold \"TWIG\""),
    ] {
        assert_says(refusal(21, &TREE.replace(right, wrong)), &["TreeEnsembleRegressor", cause]);
    }
    let open =
        TREE.replace("f32[n,1]", "f32[n,c]").replace("featureids=[0,0,0", "featureids=[0,0,3");
    check_fault(21, &open, &["f32[1,2] 0"], &["the trees read column 3"]);
}

#[test]
fn one_score_for_two_classes_is_a_margin_or_a_probability() {
    let classifier = |rest: &str| {
        let tree = TREE.replace("Regressor", "Classifier").replace("target_", "class_");
        tree.replace("y = ", "label y = ")
            .replace("output", "output label")
            .replace("[10.0,20,30]", &format!("{rest} classlabels_int64s=[7,3]"))
    };
    let x = ["f32[3,1] 1 2 3"];
    check(
        21,
        &classifier("[0.25,0.5,0.75]"),
        &x,
        &["i64[3] 7 7 3", "f32[3,2] 0.75 0.25 0.5 0.5 0.25 0.75"],
    );
    check(21, &classifier("[-1.0,0.25,2]"), &x, &["i64[3] 7 3 3", "f32[3,2] 1 -1 -0.25 0.25 -2 2"]);
    let boosted = classifier("[0.25,0.5,0.75] post_transform='LOGISTIC' base_values=[-0.3]");
    check(
        21,
        &boosted,
        &x,
        &["i64[3] 7 3 3", "f32[3,2] 0.5124974 0.4875026 0.450166 0.549834 0.3893608 0.6106392"],
    );
}

#[test]
fn a_target_with_no_vote_is_zero() {
    let least = TREE
        .replace("target_ids=[0,0,0]", "target_ids=[0,1,1] n_targets=2 aggregate_function='MIN'");
    check(21, &least, &["f32[2,1] 1 2"], &["f32[2,2] 10 0 0 20"]);
    check(21, &least.replace("10.0,20", "10.0,inf"), &["f32[2,1] 1 2"], &["f32[2,2] 10 0 0 inf"]);
}

#[test]
fn the_last_of_equal_keys_counts_and_nan_is_a_key() {
    let text = "input x f32[n]
        few = ml.LabelEncoder(x) keys_floats=[2.5,NaN,2.5,0] values_int64s=[1,2,3,4]
        many = ml.LabelEncoder(x) keys_floats=[2.5,NaN,2.5,0,7,8,9] values_int64s=[1,2,3,4,5,6,7] default_int64=-9
        output few many";
    check(21, text, &["f32[5] 2.5 -NaN -0 9 1"], &["i64[5] 3 2 4 -1 -1", "i64[5] 3 2 4 7 -9"]);
}

#[test]
fn strings_may_be_moved_and_looked_up_but_no_more() {
    let with = |nodes: &str| {
        format!("input a text[n]\n input b text[n]\n input x f32[n]\n {nodes}\n output y")
    };
    for (nodes, cause) in [
        ("y = Add(a, b)", "strings are supported only as categories and labels"),
        ("y = Cast(a) to=1", "strings are supported only"),
        ("y = StringConcat(a, b)", "StringConcat"),
        ("y = Concat(a, x) axis=0", "strings are mixed with numbers"),
        ("y = Equal(a, b)", "comparing two inputs' strings"),
        ("y = Concat(a, b) axis=0", "strings that come from an input cannot be an output"),
    ] {
        assert_says(refusal(21, &with(nodes)), &[cause]);
    }
    let strict = with(
        "both = Concat(a, b) axis=0\n y = ml.OneHotEncoder(both) cats_strings=['p','q'] zeros=0",
    );
    check(21, &strict, &["i64[1] 1", "i64[1] 0", "f32[1] 0"], &["f32[2,2] 0 1 1 0"]);
    check_fault(21, &strict, &["i64[1] 1", "i64[1] -1", "f32[1] 0"], &["none of the categories"]);
}

#[test]
fn a_map_is_a_row_with_the_keys_that_its_readers_want() {
    let mut stored = model(
        21,
        "input m f32[]
        a = ml.DictVectorizer(m) int64_vocabulary=[5,1]
        b = ml.CastMap(m) map_form='SPARSE' max_map=2 cast_to='TO_INT64'
        output a b",
    );
    let ty = &mut stored.graph.as_mut().unwrap().inputs[0].ty;
    let map = Some(Box::new(proto::MapType { value: ty.take().map(Box::new) }));
    *ty = Some(proto::Type { map, ..Default::default() });
    let legend = import(&stored, &Options::default()).unwrap().legend.unwrap();
    assert_eq!(legend.inputs["m"].labels, Some([5, 1, 0].map(Label::Integer).into()));
    check_model(
        &stored,
        &[array("f32[1,3] 50 10.5 3")],
        &[array("f32[1,2] 50 10.5"), array("i64[1,2] 3 10")],
    );
}
