//! Folding adapters into their weights, and taking them out again.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use candle_layers::lora::LoraOptions;
use candle_layers::*;
use tempfile::tempdir;

use super::{FOLDER, Model, answers, check_near};
use crate::CPU;
use crate::common::*;

#[test]
fn dora_and_an_embeddings_adapter_merge_and_unmerge() -> Result<()> {
    for case in ["dora", "adapted-embedding", "dora-embedding"] {
        let mut model = Model::base(DType::F64, CPU)?;
        model.head = model.head.deep_clone()?;
        lora::load(&mut model, format!("{FOLDER}/{case}"))?;
        for change in [lora::merge, lora::unmerge] {
            change(&mut model)?;
            check_near(&model.run()?, &answers(case, "y")?[""], DType::F32).context(case)?;
        }
        lora::remove(&mut model)?;
        check_near(&model.run()?, &Model::base(DType::F64, CPU)?.run()?, DType::F32).context(case)?;
    }
    Ok(())
}

#[test]
fn merging_keeps_the_outputs_and_can_be_undone() -> Result<()> {
    let folder = tempdir()?;
    for (device, dtype) in targets() {
        let mut model = Model::adapted("names", dtype, &device)?;
        let untouched = model.clone();
        let variables = Vec::from_iter(model.trained().values().map(Tensor::id));
        let expected = &answers("names", "y")?[""];
        for _ in 0..2 {
            lora::merge(&mut model)?;
            check_near(&model.run()?, expected, dtype)?;
        }
        check_near(&untouched.run()?, expected, dtype)?;
        model.save(folder.path().join("merged"))?;
        let mut plain = Model::base(dtype, &device)?;
        plain.load(folder.path().join("merged"))?;
        assert_eq!(values(&plain.run()?), values(&model.run()?));
        lora::save(&model, folder.path())?;

        let mut copy = model.deep_clone()?;
        lora::unmerge(&mut copy)?;
        assert!(copy.trained().values().all(|tensor| !variables.contains(&tensor.id())));
        let _alive = model.inference_copy()?;
        lora::unmerge(&mut model)?;
        check_near(&model.run()?, expected, dtype)?;
        assert_eq!(Vec::from_iter(model.trained().values().map(Tensor::id)), variables);
        lora::remove(&mut model)?;
        check_near(&model.run()?, &Model::base(dtype, &device)?.run()?, dtype)?;
    }
    Ok(())
}

#[test]
fn a_merge_that_would_do_harm_changes_nothing() -> Result<()> {
    let mut model = Model::base(DType::F16, CPU)?;
    assert_refused(lora::merge(&mut model), &["no adapter"]);
    lora::attach(&mut model, &LoraOptions::new(["up", "head"]), &mut Generator::new(0))?;
    let before = model.state();
    assert_refused(lora::merge(&mut model), &["head.weight", "tied", "embed.weight"]);
    assert_eq!(model.state(), before);

    let mut model = Model::adapted("names", DType::F16, CPU)?;
    Init::Constant(ConstantOptions::new(1e7))
        .fill(&model.trained()["blocks.1.down.lora_B.weight"], &mut Generator::new(0))?;
    let before = model.state();
    assert_refused(lora::merge(&mut model), &["blocks.1.down.weight", "f16"]);
    assert_eq!(model.state(), before);
    Ok(())
}
