//! Adam with decoupled weight decay, in one pass over each parameter.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{Error, Result, Tensor, Var, bail};
use candle_nn::{Optimizer, ParamsAdamW};
use serde::{Deserialize, Serialize};

use crate::autograd::backward_keeping_graph;
use crate::backend::{Kernel, Launch};
use crate::checkpoint::{LoadOptions, SaveOptions, Source, file_error, save_with_records};
use crate::formula::{Map, Real};
use crate::tensor::{compute_dtype, storage_address};
use crate::tree::Layer;

const RECORD: &str = "adamw";

/// PyTorch's AdamW. It updates in place, and keeps the moments of half-precision parameters in f32.
///
/// As in PyTorch, a parameter with no gradient is left alone and does not count the step.
/// [`Accumulator`](super::Accumulator) names such parameters.
#[derive(Debug)]
pub struct AdamW {
    states: Vec<State>,
    params: ParamsAdamW,
}

#[derive(Debug)]
struct State {
    variable: Var,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    steps: u64,
}

/// What the state file holds besides the moments.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    lr: f64,
    beta1: f64,
    beta2: f64,
    eps: f64,
    weight_decay: f64,
    steps: BTreeMap<String, u64>,
}

fn check(&ParamsAdamW { lr, beta1, beta2, eps, weight_decay }: &ParamsAdamW) -> Result<()> {
    for (name, value) in [("lr", lr), ("eps", eps), ("weight_decay", weight_decay)] {
        if !(value.is_finite() && value >= 0.0) {
            bail!("AdamW: {name} must be finite and at least 0, but is {value}")
        }
    }
    match [("beta1", beta1), ("beta2", beta2)].into_iter().find(|(_, value)| !(0.0..1.0).contains(value)) {
        Some((name, value)) => bail!("AdamW: {name} must be at least 0 and less than 1, but is {value}"),
        None => Ok(()),
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    /// A variable that is given twice is updated once, and one that is not a float is left out.
    fn new(variables: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        check(&params)?;
        let mut seen = HashSet::new();
        let variables =
            variables.into_iter().filter(|variable| variable.dtype().is_float() && seen.insert(variable.id()));
        let states = variables.map(|variable| {
            let zeros = || Tensor::zeros(variable.shape(), compute_dtype(variable.dtype()), variable.device());
            Ok(State { exp_avg: zeros()?, exp_avg_sq: zeros()?, steps: 0, variable })
        });
        Ok(Self { states: states.collect::<Result<_>>()?, params })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        const KERNEL: Kernel = Kernel::map::<Update, _, _, _>();

        // Everything is checked first, so that a refused step changes nothing.
        check(&self.params)?;
        let states = self.states.iter_mut();
        let due: Vec<_> = states.filter_map(|state| Some((gradients.get(&state.variable)?, state))).collect();
        for (gradient, State { variable, exp_avg, .. }) in &due {
            let fits = gradient.shape() == variable.shape() && gradient.device().same_device(variable.device());
            if !fits || ![variable.dtype(), exp_avg.dtype()].contains(&gradient.dtype()) {
                bail!(
                    "AdamW: a gradient of {:?} {:?} doesn't fit its variable of {:?} {:?}, or is on another device",
                    gradient.dtype(),
                    gradient.dims(),
                    variable.dtype(),
                    variable.dims()
                )
            }
        }

        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        for (gradient, state) in due {
            let steps = state.steps.saturating_add(1);
            let unbias = |beta: f64| 1.0 / (1.0 - libm::pow(beta, steps as f64));
            let options = [
                1.0 - lr * weight_decay,
                1.0 - beta1,
                beta2,
                1.0 - beta2,
                lr * unbias(beta1),
                unbias(beta2).sqrt(),
                eps,
            ];
            let launch = Launch::new("AdamW", &KERNEL, &state.variable).options(&options).read(gradient)?;
            let [] = launch.update(&state.variable)?.update(&state.exp_avg)?.update(&state.exp_avg_sq)?.run()?;
            state.steps = steps;
        }
        Ok(())
    }

    /// A loss that depends on none of the variables is an error, since nothing would be learnt.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let gradients = backward_keeping_graph(loss)?;
        if !self.states.iter().any(|state| gradients.get(&state.variable).is_some()) {
            bail!(
                "AdamW: no gradient reached any of its variables; did the model run under `no_grad`, \
                 or was it frozen, unfrozen, cast or moved since the optimiser was made?"
            )
        }
        self.step(&gradients)
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.lr = lr;
    }
}

impl AdamW {
    /// An optimiser with this learning rate and PyTorch's other defaults.
    pub fn new_lr(variables: Vec<Var>, lr: f64) -> Result<Self> {
        Self::new(variables, ParamsAdamW { lr, ..ParamsAdamW::default() })
    }

    /// The hyperparameters.
    pub fn params(&self) -> &ParamsAdamW {
        &self.params
    }

    /// Replaces the hyperparameters. The next step checks them.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.params = params;
    }

    /// Saves the moments, step counts and hyperparameters as safetensors, under the names that `model` gives its
    /// parameters. The old file stays whole on failure.
    pub fn save(&self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        check(&self.params)?;
        let names = self.names(model)?;
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        let steps = names.iter().cloned().zip(self.states.iter().map(|state| state.steps)).collect();
        let record =
            serde_json::to_string(&Record { lr, beta1, beta2, eps, weight_decay, steps }).map_err(Error::wrap)?;
        save_with_records(&self.moments(&names), path.as_ref(), &SaveOptions::default(), vec![(RECORD, record)])
    }

    /// Restores all that [`save`](Self::save) wrote, strictly. If the file doesn't fit, nothing changes.
    pub fn load(&mut self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        let names = self.names(model)?;
        let source = Source::open(path.as_ref())?;
        let Some(Record { lr, beta1, beta2, eps, weight_decay, steps }) = source.record(RECORD)? else {
            return Err(file_error(&source.path, "the file holds no AdamW state"));
        };
        let params = ParamsAdamW { lr, beta1, beta2, eps, weight_decay };
        check(&params).map_err(|cause| file_error(&source.path, cause))?;
        let uncounted: Vec<&str> = names.iter().filter(|name| !steps.contains_key(*name)).map(String::as_str).collect();
        if !uncounted.is_empty() {
            return Err(file_error(&source.path, format_args!("the file has no state for {}", uncounted.join(", "))));
        }
        source.load_into(&self.moments(&names), &LoadOptions::default())?;
        self.states.iter_mut().zip(&names).for_each(|(state, name)| state.steps = steps[name]);
        self.params = params;
        Ok(())
    }

    fn names(&self, model: &dyn Layer) -> Result<Vec<String>> {
        // By storage, which freezing keeps. Views of a variable are tracked, and are not it.
        let tensors = model.named_parameters().into_iter().chain(model.named_buffers());
        let tensors = tensors.filter(|(_, tensor)| tensor.is_variable() || !tensor.track_op()).rev();
        let mut names: HashMap<_, _> = tensors.map(|(name, tensor)| (storage_address(&tensor), name)).collect();
        let name = |State { variable, .. }: &State| match names.remove(&storage_address(variable)) {
            Some(name) => Ok(name),
            None => bail!(
                "AdamW: its variable of shape {:?} is not in this {}; was the model cast, moved or unfrozen since?",
                variable.dims(),
                model.name()
            ),
        };
        self.states.iter().map(name).collect()
    }

    fn moments(&self, names: &[String]) -> Vec<(String, Tensor)> {
        let both = |(name, state): (&String, &State)| {
            [
                (format!("{name}.exp_avg"), state.exp_avg.clone()),
                (format!("{name}.exp_avg_sq"), state.exp_avg_sq.clone()),
            ]
        };
        names.iter().zip(&self.states).flat_map(both).collect()
    }
}

struct Update;

impl Map<4, 3, 7> for Update {
    #[inline(always)]
    fn apply<R: Real>([grad, value, mean, square]: [R; 4], options: [R; 7]) -> [R; 3] {
        let [decay, mean_rate, beta2, square_rate, step_size, unbias, eps] = options;
        let mean = (grad - mean).mul_add(mean_rate, mean);
        let square = (grad * square_rate).mul_add(grad, square * beta2);
        let step = mean * step_size / square.sqrt().mul_add(unbias, eps);
        // With eps = 0, a gradient that has always been zero would give 0 / 0.
        [value.mul_add(decay, -R::select(mean.equals(0.0), 0.0, step)), mean, square]
    }
}
