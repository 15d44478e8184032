//! An optimiser described as data.

use super::adafactor::AdafactorOptions;
use super::adagrad::{AdadeltaOptions, AdagradOptions};
use super::adam::{AdamOptions, AdamWOptions};
use super::adamw_8bit::AdamW8bitOptions;
use super::method::Method;
use super::muon::MuonOptions;
use super::nadam::{NAdamOptions, RAdamOptions};
use super::rmsprop::RMSpropOptions;
use super::sgd::SGDOptions;
use crate::config::{
    Checked, Fields, IgnoredArgument, Invalid, Json, Setting, expected, require, serde_by_setting, tagged,
};

const MAX_GROUPS: usize = 10_000;
const DECAY_FIELD: &str = "decay_biases_and_norms";
/// Arguments that only choose among PyTorch's implementations.
const IGNORED_ARGUMENTS: &[IgnoredArgument] = &[
    IgnoredArgument { name: "foreach", only: None },
    IgnoredArgument { name: "fused", only: None },
    IgnoredArgument { name: "capturable", only: None },
    IgnoredArgument { name: "differentiable", only: Some(Json::Bool(false)) },
];

tagged! {
    /// The options of any optimiser but [`LBFGS`](super::LBFGS).
    Algorithm: Method, "optimiser", IGNORED_ARGUMENTS;
    SGD(SGDOptions) = "sgd",
    Adam(AdamOptions) = "adam",
    AdamW(AdamWOptions) = "adamw",
    RMSprop(RMSpropOptions) = "rmsprop",
    Muon(MuonOptions) = "muon",
    Adagrad(AdagradOptions) = "adagrad",
    Adadelta(AdadeltaOptions) = "adadelta",
    Adafactor(AdafactorOptions) = "adafactor",
    NAdam(NAdamOptions) = "nadam",
    RAdam(RAdamOptions) = "radam",
    AdamW8bit(AdamW8bitOptions) = "adamw_8bit",
}

/// An optimiser, and any groups of parameters that have options of their own.
///
/// In JSON the algorithm's fields stand beside the others. A group inherits the fields that it leaves out from the top
/// level, unless it has its own `type`:
///
/// ```json
/// {"type": "AdamW", "lr": 1e-4, "decay_biases_and_norms": false, "groups": [{"params": ["head"], "lr": 1e-2}]}
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct OptimizerConfig {
    /// For the parameters that are in no group.
    pub algorithm: Algorithm,
    /// A parameter belongs to the first that matches it. There may be 10,000.
    pub groups: Vec<ParamGroup>,
    /// Whether weight decay reaches the parameters of norms, those whose names have `bias` in their last part, and all
    /// others with fewer than two dimensions. It does by default, as in PyTorch.
    pub decay_biases_and_norms: bool,
}

/// Parameters that are chosen by path, and their options.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParamGroup {
    /// The paths of parameters, or of layers for all below them. A `*` stands for any text, and a `?` for one
    /// character. A path that matches nothing is an error.
    pub params: Vec<String>,
    /// The group's optimiser, which may be of another kind than the rest use.
    pub algorithm: Algorithm,
}

impl OptimizerConfig {
    /// The same options for all parameters.
    pub fn new(algorithm: impl Into<Algorithm>) -> Self {
        Self { algorithm: algorithm.into(), groups: Vec::new(), decay_biases_and_norms: true }
    }

    /// Adds a [`ParamGroup`].
    #[must_use]
    pub fn group(mut self, params: impl IntoIterator<Item: Into<String>>, algorithm: impl Into<Algorithm>) -> Self {
        let params = params.into_iter().map(Into::into).collect();
        self.groups.push(ParamGroup { params, algorithm: algorithm.into() });
        self
    }

    /// Sets [`decay_biases_and_norms`](#structfield.decay_biases_and_norms).
    #[must_use]
    pub fn decay_biases_and_norms(self, decay_biases_and_norms: bool) -> Self {
        Self { decay_biases_and_norms, ..self }
    }

    /// The options of group `index`. The parameters that are in no group count as group 0.
    pub(super) fn method(&self, index: usize) -> &dyn Method {
        let algorithm = if index == 0 { &self.algorithm } else { &self.groups[index - 1].algorithm };
        algorithm.inner()
    }

    /// What errors call the optimiser.
    pub(super) fn name(&self) -> &'static str {
        self.method(0).name()
    }

    /// Each group's own learning rate, indexed as in [`method`](Self::method).
    pub(super) fn base_rates(&self) -> impl Iterator<Item = f64> {
        (0..=self.groups.len()).map(|index| self.method(index).common().lr)
    }
}

pub fn at_group(index: usize) -> impl Fn(Invalid) -> Invalid {
    move |error| error.within(format_args!("groups[{index}]"))
}

fn check_group_count(count: usize) -> Checked {
    if count > MAX_GROUPS {
        return Err(Invalid::new(format!("there are more than the limit of {MAX_GROUPS}")).within("groups"));
    }
    Ok(())
}

impl ParamGroup {
    /// Without a `type`, the group takes the options that it leaves out from `inherited`.
    fn read(json: Json, inherited: &Algorithm) -> Checked<Self> {
        let mut fields = Fields::of_any(json)?;
        let params = fields.required("params")?;
        let Json::Object(own) = fields.rest() else { unreachable!("fields are an object") };
        let has_type = own.iter().any(|(name, _)| name == "type");
        let options = if has_type { Json::Object(own) } else { inherited.write().with_fields(own) };
        Ok(Self { params, algorithm: Algorithm::read(options).map_err(|error| error.or_fields("params"))? })
    }

    fn write(&self) -> Json {
        self.algorithm.write().with_fields([("params".into(), self.params.write())])
    }

    fn check(&self) -> Checked {
        let params = self.params.clone();
        require!(!params.is_empty(), params, "at least one path");
        self.algorithm.check()
    }
}

impl Setting for OptimizerConfig {
    fn read(json: Json) -> Checked<Self> {
        let mut fields = Fields::of_any(json)?;
        let decay_biases_and_norms = fields.optional(DECAY_FIELD)?.unwrap_or(true);
        let groups = match fields.take("groups") {
            None | Some(Json::Null) => Vec::new(),
            Some(Json::List(groups)) => groups,
            Some(other) => return Err(expected("a list", &other).within("groups")),
        };
        check_group_count(groups.len())?;
        let algorithm =
            Algorithm::read(fields.rest()).map_err(|error| error.or_fields("groups, decay_biases_and_norms"))?;
        let groups = groups
            .into_iter()
            .enumerate()
            .map(|(index, json)| ParamGroup::read(json, &algorithm).map_err(at_group(index)));
        let config = Self { groups: groups.collect::<Checked<_>>()?, algorithm, decay_biases_and_norms };
        config.check().map(|()| config)
    }

    fn write(&self) -> Json {
        let mut fields = Vec::new();
        if !self.decay_biases_and_norms {
            fields.push((DECAY_FIELD.into(), Json::Bool(false)));
        }
        if !self.groups.is_empty() {
            fields.push(("groups".into(), Json::List(self.groups.iter().map(ParamGroup::write).collect())));
        }
        self.algorithm.write().with_fields(fields)
    }

    fn check(&self) -> Checked {
        check_group_count(self.groups.len())?;
        self.algorithm.check()?;
        self.groups.iter().enumerate().try_for_each(|(index, group)| group.check().map_err(at_group(index)))
    }
}

serde_by_setting!(OptimizerConfig);
