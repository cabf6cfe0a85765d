//! The whole plans of `explain`.

use serde_json::{Value, json};

use crate::{items, millstone};

const OPERATORS: [&str; 3] = [
    "conv --input 1x64x56x56 --filters 128 --padding same",
    "pool --input 1x64x112x112 --kernel 3 --stride 2",
    "attention --heads 32 --kv-heads 8 --queries 512 --head-size 128 --cache f16 --causal",
];

fn on_haswell(words: &str) -> Value {
    millstone(&format!("explain {words} --cpu haswell")).json()
}

#[track_caller]
fn assert_has_fields(text: &str, labels: &[&str]) {
    for label in labels {
        assert!(text.lines().any(|line| line.starts_with(&format!("{label} "))), "no {label} in {text}");
    }
}

#[test]
fn a_product_of_known_sizes_shows_its_whole_plan() {
    let words = "-m 4096 -k 4096 -n 512 --threads 8";
    let answer = on_haswell(words);
    for key in ["cpu", "arch", "native", "features", "query", "kernel", "packing", "extractor", "tier", "losers"] {
        assert!(answer.get(key).is_some(), "{key} is released");
    }
    assert_eq!([&answer["algorithm"], &answer["blocking"]["threads"]], [&json!("blocked"), &json!(8)]);
    assert!(items(&answer["losing_algorithms"]).iter().any(|loser| loser["algorithm"] == "small"));

    let text = millstone(&format!("explain {words} --cpu haswell")).text();
    assert_has_fields(&text, &["algorithm", "operands", "kernel", "packing", "extractor", "tier", "blocking"]);
    assert_has_fields(&text, &["threads", "scratch", "tuning", "cycles", "small"]);
    assert!(text.contains("modelled, not measured") && !text.contains("A whole plan needs"));
}

#[test]
fn a_product_of_unknown_sizes_shows_its_kernel_and_what_is_missing() {
    let answer = on_haswell("-n 1");
    assert!(answer["kernel"].is_string() && answer["algorithm"].is_null() && answer["blocking"].is_null());
    assert!(millstone("explain -n 1").text().contains("\nA whole plan needs m, k and n: add -m and -k.\n"));
    assert!(millstone("explain").text().contains("add -m, -k and -n.\n"));
}

#[test]
fn narrow_weights_of_few_features_are_said_to_be_read_as_f32() {
    let notes = |words| on_haswell(&format!("-k 4096 -n 1 --weights {words}"))["notes"].clone();
    assert_eq!(
        notes("q4_0 -m 4"),
        json!(["These q4_0 weights have few features, so kernels read a copy in f32 rows."])
    );
    assert_eq!([notes("q4_0 -m 64"), notes("f32 -m 4")], [json!([]), json!([])]);
}

#[test]
fn each_operator_shows_its_plan_for_any_cpu_and_threads() {
    for words in OPERATORS {
        let text = millstone(&format!("explain {words}")).text();
        assert_has_fields(
            &text,
            &["query", "output", "algorithm", "blocking", "threads", "scratch", "tuning", "cycles"],
        );
        let plan = |target| millstone(&format!("explain {words} {target}")).json()["plans"][0].clone();
        let row = |target| {
            let plan = plan(target);
            plan["kernel"].as_str().or(plan["routine"].as_str()).unwrap().to_owned()
        };
        assert!(row("--cpu zen5").starts_with("avx512"), "{words}");
        assert!(row("--cpu zen5 --isa -avx512f --unproven").starts_with("avx2"), "{words}");
        assert!(row("--arch aarch64").starts_with("neon"), "{words}");
        assert_eq!([&plan("")["blocking"]["threads"], &plan("--threads 4")["blocking"]["threads"]], [1, 4]);
        assert!(items(&plan("")["losing_algorithms"]).iter().all(|loser| loser["reason"].is_string()));
        assert_eq!(millstone(&format!("explain --json --cpu haswell {words}")).text(), {
            millstone(&format!("explain {words} --cpu haswell --json")).text()
        });
    }
}

#[test]
fn dimensions_read_in_any_usual_spelling() {
    let usual = on_haswell("convolution --input 1x64x56x56 --kernel 3");
    for words in ["1X64X56X56 --kernel 3x3", "1,64,56,56 --kernel 3,3", "1 64 56 56 --kernel 3 3", "[1, 64, 56, 56]"] {
        assert_eq!(on_haswell(&format!("conv --input {words}")), usual, "{words}");
    }
}

#[test]
fn options_shape_the_output() {
    for (words, output) in [
        ("conv --input 1x3x224x224 --filters 64 --kernel 7 --stride 2 --padding 3", json!([1, 64, 112, 112])),
        ("conv --input 2x9x9x8 --layout NHWC --dilation 2 --padding 0,1,2,0 --groups 2", json!([2, 7, 6, 8])),
        ("conv --input 1x80x3000 --filters 384 --padding SAME_UPPER --stride 2", json!([1, 384, 1500])),
        ("conv --input 1x32x8x8 --type u8 --store u8 --zero-points --depthwise", json!([1, 32, 6, 6])),
        ("conv --input 1x32x8x8 --type i8 --store f32", json!([1, 32, 6, 6])),
        ("conv --input 1x8x4x4 --filters 2 --stride 2 --transposed --output-padding 1", json!([1, 2, 10, 10])),
        ("pooling --input 1x8x6x6 --kernel 3 --stride 2", json!([1, 8, 2, 2])),
        ("pool --input 1x8x6x6 --kernel 3 --stride 2 --ceil-mode --max --type u8", json!([1, 8, 3, 3])),
        ("pool --input 1x7x7x512 --layout nhwc --average --global", json!([1, 1, 1, 512])),
        ("attention --batch 2 --keys 99 --cache q4_0 --page-size 16", json!([2, 1, 1, 64])),
        ("attention --batch 2 --heads 4 --keys 99 --value-size 32 --window 16", json!([2, 4, 1, 32])),
    ] {
        assert_eq!(on_haswell(words)["output"], output, "{words}");
    }
}

#[test]
fn winograd_and_phases_show_only_when_asked_for() {
    let algorithm = |flag| on_haswell(&format!("conv --input 1x64x56x56 {flag}"))["plans"][0]["algorithm"].clone();
    assert!(algorithm("--winograd") == "winograd" && algorithm("") != "winograd");
    let words = "conv --input 1x64x32x32 --kernel 4 --stride 2 --padding 1 --transposed";
    assert_eq!(items(&on_haswell(words)["plans"]).len(), 4);
    assert!(millstone(&format!("explain {words}")).text().contains(" 4 of 4\n"));
}

#[test]
fn bad_operators_name_the_cause() {
    for (words, cause) in [
        ("conv", "--input"),
        ("conv --input 56x56", "--input needs 4 sizes"),
        ("conv --input 1x0x8x8", "bad --input `1x0x8x8`: `0` is not a whole number"),
        ("conv --input 1x8x8x8 --kernel 3x3x3", "--kernel has 3 values"),
        ("conv --input 1x8x8x8 --kernel 9", "window"),
        ("conv --input 1x8x8x8 --stride -1", "`-1` is not a whole number"),
        ("conv --input 1x8x8x8 --padding smae", "padding is same"),
        ("conv --input 1x8x8x8 --padding 1,1,1", "--padding has 3 values"),
        ("conv --input 1x8x8x8 --groups 3", "3 groups must divide"),
        ("conv --input 1x8x8x8 --type f64", "f32, u8 or i8"),
        ("conv --input 1x8x8x8 --type u8 --winograd", "take only f32"),
        ("conv --input 1x8x8x8 --transposed --stride 99", "limit of 1024 phases"),
        ("pool --input 1x8x8x8 --average --type u8", "pooling takes f32"),
        ("pool --input 1x8x8x8 --global --kernel 2", "cannot be used with"),
        ("attention --heads 8 --kv-heads 3", "no multiple"),
        ("attention --head-size 2048", "1024"),
        ("attention --cache i8", "q8_0, q4_0, f16, bf16 or f32"),
        ("attention --threads 0", "`0` is not a whole number"),
        ("-m 64 attention", "the options of a product"),
        ("--cpu zen3 attention --arch aarch64", "cannot be used with"),
    ] {
        millstone(&format!("explain {words}")).refuses(cause);
    }
}
