//! A tie holds through every operation, or the operation fails and changes nothing, or the next optimiser and save do.

use anyhow::{Result, ensure};
use candle_core::{DType, Module, Tensor, Var};
use candle_layers::optim::{AdamW, Optimizer, OptimizerConfig, SGDOptions};
use candle_layers::*;
use tempfile::NamedTempFile;

use crate::common::*;
use crate::tree::Tied;
use crate::{CPU, snapshot};

type View = fn(&Tensor) -> candle_core::Result<Tensor>;

const SAME: View = |weight| Ok(weight.clone());
const TRANSPOSED: View = Tensor::t;
const COLUMNS: View = |weight| weight.narrow(1, 1, 2);
const VIEWS: [View; 5] =
    [SAME, TRANSPOSED, |weight| weight.reshape((2, 6)), |weight| weight.narrow(0, 1, 2)?.t(), COLUMNS];

/// `b` holds a view of `a`'s weight. It is the first field, so that the order is not what finds the base.
#[derive(Clone)]
struct Pair {
    b: Linear,
    a: Linear,
    view: View,
}

impl_layer!(Pair { b, a });

impl Pair {
    fn new(view: View, seed: u64) -> Result<Self> {
        let weight = Var::from_tensor(&random((3, 4), seed))?.into_inner();
        Ok(Self { b: Linear::new(view(&weight)?, None), a: Linear::new(weight, None), view })
    }

    /// Writes through `a` and reads through `b`.
    fn check_tied(&self, seed: u64) -> Result<()> {
        Init::Normal(NormalOptions::default()).fill(self.a.weight(), &mut Generator::new(seed))?;
        ensure!(values(self.b.weight()) == values(&(self.view)(self.a.weight())?), "the values have come apart");
        ensure!(self.a.weight().dtype() == self.b.weight().dtype() && self.parameter_count() == 12);
        if self.b.weight().track_op() {
            let variables = self.trainable_variables();
            let gradients = self.b.weight().to_dtype(DType::F32)?.sum_all()?.backward()?;
            match &variables[..] {
                [variable] => ensure!(gradients.get(variable).is_some(), "the gradient goes elsewhere"),
                // `a` was frozen alone, so no layer holds the variable that `b` is a view of.
                _ => assert_refused(AdamW::new_lr(variables, 0.1)?.step(&gradients), &["no optimiser holds"]),
            }
        }
        Ok(())
    }

    fn shares_storage(&self) -> bool {
        let address = |layer: &Linear| std::ptr::from_ref(&*layer.weight().storage_and_layout().0);
        address(&self.a) == address(&self.b)
    }

    fn state(&self) -> [(candle_core::TensorId, Vec<f64>); 2] {
        [&self.a, &self.b].map(|layer| (layer.weight().id(), values(layer.weight())))
    }
}

#[test]
fn after_any_sequence_a_tie_holds_or_the_model_is_refused() -> Result<()> {
    let file = NamedTempFile::new()?;
    let mut outcomes = [0; 3];
    for seed in 0..300 {
        let mut generator = Generator::new(seed);
        let mut choose = |count: u32| generator.permutation(count)[0] as usize;
        let mut model = Pair::new(VIEWS[seed as usize % VIEWS.len()], seed)?;
        let mut history = Vec::new();
        for round in 0..12 {
            let before = model.state();
            let [action, part, dtype] = [choose(8), choose(3), choose(4)];
            history.push((action, part, dtype));
            let layer: &mut dyn Layer = match part {
                0 => &mut model,
                1 => &mut model.a,
                _ => &mut model.b,
            };
            let outcome = match action {
                0 => layer.freeze(""),
                1 => layer.unfreeze(""),
                2 => layer.to_dtype(FLOATS[dtype]),
                3 => layer
                    .save_with(file.path(), &SaveOptions::default())
                    .and_then(|()| layer.load_with(file.path(), &LoadOptions::default()).map(drop)),
                4 => model.freeze(["", "a", "b"][part]),
                5 => model.unfreeze(["", "a", "b"][part]),
                6 => model.deep_clone().map(|copy| model = copy),
                _ => model.inference_copy().map(|copy| model = copy),
            };
            ensure!(outcome.is_ok() || model.state() == before, "seed {seed}: {history:?} failed half-way");
            let is_refused = model.save(file.path()).is_err_and(|error| error.to_string().contains("came apart"));
            ensure!(model.shares_storage() != is_refused, "seed {seed}: {history:?}");
            if is_refused {
                assert!(part != 0 && action < 4, "seed {seed}: {history:?} cut a tie from the top");
                assert_refused(OptimizerConfig::new(SGDOptions::default()).build(&model), &["b.weight and a.weight"]);
                assert_refused(model.deep_clone().map(drop), &["came apart"]);
                outcomes[2] += 1;
                break;
            }
            model.check_tied(round).map_err(|error| error.context(format!("seed {seed}: {history:?}")))?;
            outcomes[usize::from(outcome.is_ok())] += 1;
        }
    }
    assert!(outcomes[0] > 50 && outcomes[1] > 1500 && outcomes[2] > 50, "{outcomes:?}");
    Ok(())
}

#[test]
fn a_tied_transpose_is_counted_once_and_trains_after_any_change() -> Result<()> {
    let mut model = Pair::new(TRANSPOSED, 0)?;
    assert_eq!(Vec::from_iter(model.named_parameters().into_iter().map(|(name, _)| name)), ["a.weight"]);
    model.freeze("")?;
    model = model.deep_clone()?;
    model.to_dtype(DType::F64)?;
    model.unfreeze("b")?;
    model.check_tied(0)?;

    // The sum of W·Wᵀ has the gradient 2·(the sums of W's columns), in every row.
    let identity = Tensor::eye(3, DType::F64, CPU)?;
    let loss = model.a.forward(&model.b.forward(&identity)?)?.sum_all()?;
    let expected = (model.a.weight().sum_keepdim(0)? * 2.0)?.broadcast_as((3, 4))?;
    check_close(&values(autograd::backward(&loss)?.get(model.a.weight()).unwrap()), &values(&expected), 1e-12, 1e-12)
}

#[test]
fn a_child_that_is_frozen_alone_stays_tied_and_frozen() -> Result<()> {
    let mut model = Pair::new(SAME, 0)?;
    model.a.freeze("")?;
    model.to_dtype(DType::BF16)?;
    model.check_tied(0)?;
    assert!(!model.a.weight().track_op() && model.b.weight().is_variable());
    model.a.unfreeze("")?;
    model.check_tied(1)?;
    assert_eq!(model.a.weight().id(), model.b.weight().id());
    Ok(())
}

#[test]
fn children_that_are_cast_in_turn_are_refused_whatever_went_before() -> Result<()> {
    let file = NamedTempFile::new()?;
    let preludes: [fn(&mut Pair) -> candle_core::Result<()>; 3] = [
        |_| Ok(()),
        |model| model.modules_at_mut(["a"]).map(drop),
        |model| (0..20).try_for_each(|round| model.to_dtype([DType::F64, DType::F32][round % 2])),
    ];
    for prelude in preludes {
        let mut model = Pair::new(SAME, 0)?;
        prelude(&mut model)?;
        model.a.clone().to_dtype(DType::F16)?;
        model.save(file.path())?;
        model.a.to_dtype(DType::F64)?;
        model.b.to_dtype(DType::F64)?;
        assert_refused(AdamW::new_lr(model.trainable_variables(), 0.1), &["were tied"]);
        assert_refused(model.save(file.path()), &["b.weight and a.weight were tied"]);

        model.b = model.b.deep_clone()?;
        model.save(file.path())?;
    }
    Ok(())
}

#[test]
fn the_printout_marks_a_tie() -> Result<()> {
    assert_eq!(
        Pair::new(TRANSPOSED, 0)?.summary(),
        "Pair(
  (b): Linear(in_features=3, out_features=4, bias=false)  # 12 parameters, weight tied to a.weight
  (a): Linear(in_features=4, out_features=3, bias=false)  # 12 parameters
)  # 12 parameters"
    );
    Ok(())
}

#[test]
fn an_embedding_is_its_own_head() -> Result<()> {
    let embedding = Embedding::new(Var::new(&[[1f32, 2.0], [3.0, 4.0]], CPU)?.into_inner(), 2);
    let logits = embedding.as_linear(&embedding.forward(&Tensor::new(&[0u32], CPU)?)?)?;
    assert_eq!(values(&logits), [5.0, 11.0]);
    // Their sum is w₀·w₀ + w₀·w₁.
    assert_eq!(values(autograd::backward(&logits)?.get(embedding.weight()).unwrap()), [5.0, 8.0, 1.0, 2.0]);
    Ok(())
}

#[test]
fn a_view_with_gaps_is_refused_and_not_cut_loose() -> Result<()> {
    let mut model = Pair::new(COLUMNS, 0)?;
    assert_refused(model.to_dtype(DType::F16), &["b.weight is tied to a.weight", "forward pass"]);
    let mut alone = Pair::new(TRANSPOSED, 0)?.b;
    assert_refused(alone.to_dtype(DType::F16), &["lose its link"]);
    Ok(())
}

#[test]
fn slices_of_a_fused_weight_are_not_tied() -> Result<()> {
    let file = NamedTempFile::new()?;
    for dim in 0..2 {
        let build = |seed| -> Result<Vec<Linear>> {
            Ok(random((6, 6), seed).chunk(3, dim)?.into_iter().map(|slice| Linear::new(slice, None)).collect())
        };
        let mut model = build(0)?;
        assert_eq!((model.parameters().len(), model.parameter_count()), (3, 36));
        build(1)?.save(file.path())?;
        model.load(file.path())?;
        model[0].to_dtype(DType::F64)?;
        assert_eq!(snapshot(&model), snapshot(&build(1)?));
    }
    Ok(())
}

#[test]
fn a_tied_view_loads_from_either_name_and_never_from_a_conflict() -> Result<()> {
    let file = NamedTempFile::new()?;
    let load = |model: &mut Pair, tensors: &[(&str, &Tensor)]| {
        let named = Vec::from_iter(tensors.iter().map(|&(name, tensor)| (name.to_owned(), tensor.clone())));
        checkpoint::save(&named, file.path(), &SaveOptions::default())?;
        model.load(file.path())
    };
    for view in VIEWS {
        let (saved, other) = (Pair::new(view, 0)?, Pair::new(view, 1)?);
        let (a, b) = (("a.weight", saved.a.weight()), ("b.weight", saved.b.weight()));
        let is_whole = b.1.elem_count() == a.1.elem_count();
        for (tensors, loads) in [(&[a, b][..], true), (&[a], true), (&[b], is_whole)] {
            let mut model = Pair::new(view, 2)?;
            assert_eq!(load(&mut model, tensors).is_ok(), loads);
            assert_eq!(snapshot(&model) == snapshot(&saved), loads);
            model.check_tied(0)?;
        }
        let mut model = Pair::new(view, 2)?;
        let before = model.state();
        assert_refused(load(&mut model, &[a, ("b.weight", other.b.weight())]), &["tied in the model but differ"]);
        assert_eq!(model.state(), before);
    }
    Ok(())
}

#[test]
fn a_tied_model_carries_no_config() -> Result<()> {
    let Pair { a, b, .. } = Pair::new(TRANSPOSED, 0)?;
    assert_eq!(ModelConfig::describing(&Sequential::new().with(a).with(b)), None);
    Ok(())
}

#[test]
fn tied_weights_load_from_either_name_or_both() -> Result<()> {
    let (file, saved) = (tempfile::NamedTempFile::new()?, Tied::new(0)?);
    saved.save(file.path())?;
    let all = checkpoint::read(file.path(), CPU)?;
    assert!(all.contains_key("embed.weight") && all.contains_key("head.weight"), "PyTorch's strict loading wants both");
    for dropped in ["embed.weight", "head.weight", ""] {
        let kept = Vec::from_iter(all.clone().into_iter().filter(|(name, _)| name != dropped));
        checkpoint::save(&kept, file.path(), &SaveOptions::default())?;
        let mut model = Tied::new(1)?;
        model.load(file.path())?;
        assert!(model.is_tied() && snapshot(&model) == snapshot(&saved) && values(&model.buffers()[0]) == [0.0]);
    }
    let mut untied = all;
    untied.insert("head.weight".into(), random((5, 2), 9));
    checkpoint::save(&Vec::from_iter(untied), file.path(), &SaveOptions::default())?;
    assert_refused(Tied::new(1)?.load(file.path()), &["embed.weight and head.weight", "differ"]);
    Ok(())
}

#[test]
fn a_parameter_that_is_a_buffer_too_thaws() -> Result<()> {
    let mut model = Container::new();
    let weight = model.register_parameter("weight", &random(2, 0))?;
    model.register_buffer("alias", &weight)?;
    model.freeze("")?;
    model.unfreeze("")?;
    assert_eq!(model.trainable_variables().len(), 1);
    Ok(())
}
