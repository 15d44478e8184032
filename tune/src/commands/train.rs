//! `candle-tune train`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use candle_layers::Layer;
use candle_layers::optim::Run;
use candle_layers::parallel::World;
use serde_json::{Map, Value};

use super::merge::merged;
use super::setup::{ModelFlags, Setup, today};
use crate::console::Console;
use crate::data::{self, Dataset, Lengths, PassSize};
use crate::flags::{between, count};
use crate::generation::{Generation, Sampling};
use crate::memory::{Job, Memory, gib};
use crate::model::LanguageModel;
use crate::output::{self, Output, RUN, Record};
use crate::training::{Intervals, Recipe, Training};
use crate::{INTERRUPTED, device};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// JSONL of "messages", of "prompt" and "completion", or of "text"; or plain text
    data: PathBuf,
    /// The folder to save in. Earlier results there move to a subfolder [default: out/adapter, or out/finetuned]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go on with the run in that folder, if it has one. Give the same data and settings
    #[arg(long)]
    resume: bool,
    /// A second file, on which the loss is measured and nothing is learnt
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,
    /// Or the share of the data to hold out for that, such as 0.1
    #[arg(long, value_parser = between(0.0, 1.0), conflicts_with = "validation", value_name = "SHARE")]
    validation_split: Option<f64>,
    /// Run each block again in the backward pass, which saves most of the activations' memory
    #[arg(long)]
    recompute: bool,
    /// A batch with more tokens goes through the model in parts [default: 4096 on a GPU; on the CPU 1024, or 256
    /// with adapters]
    #[arg(long, value_parser = count(1 << 24), value_name = "TOKENS")]
    pass_tokens: Option<usize>,
    /// Show the model's answer to this, before and after
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The most tokens in that answer
    #[arg(long, default_value_t = 32, value_name = "TOKENS")]
    sample_tokens: usize,
    #[command(flatten)]
    recipe: Recipe,
    #[command(flatten)]
    intervals: Intervals,
}

pub fn run(args: &Args, world: &World, console: &Console) -> Result<ExitCode> {
    let Args { recipe, intervals, recompute, .. } = args;
    let out = args.out();
    let saved_run = Some(out.join(RUN)).filter(|folder| args.resume && Run::exists(folder));
    let earlier = saved_run.as_ref().map(|_| Record::read(out)).transpose()?;
    let date = earlier.as_ref().map_or_else(|| Ok(today()), Record::date)?;

    let setup = args.model.open(recipe.adapters.adapter.as_deref(), date, world)?;
    output::check(out, &setup.base)?;
    let (data, validation) = args.read_data(&setup, console)?;
    let settings = args.settings(&setup, &data)?;
    if let Some(earlier) = &earlier {
        check_same(&earlier.settings, &settings).with_context(|| format!("{} can't be resumed", out.display()))?;
    }

    let mut model = setup.load(None)?;
    recipe.prepare(&mut model, setup.base.folder.name(), saved_run.as_deref())?;
    let pass = PassSize {
        sequences: recipe.batch.div_ceil(world.size()),
        tokens: args.pass_tokens.unwrap_or(PassSize::default_tokens(&setup.device, recipe.adapters.are_trained())),
    };
    args.check_memory(&model, &data, pass, &setup.memory, console)?;
    let steps = recipe.steps(&data);
    let run = match &saved_run {
        Some(folder) => Run::resume(&mut model, folder)?,
        None => recipe.new_run(&model, steps)?,
    };
    console.note(format_args!("{} of {steps} steps to take, on {} sequences", steps - run.step.min(steps), data.len()));
    args.show_sample("before", &model, &setup, world, console)?;

    let _output = world.on_rank_0(|| match earlier {
        Some(_) => Output::lock(out),
        None => Output::create(out, &setup.base, &Record::new(date, settings), console),
    })?;
    let (base, data, validation) = (&setup.base, &data, validation.as_ref());
    let training =
        Training { base, data, validation, recipe, pass, recompute: *recompute, intervals, out, world, console };
    if !training.run(&mut model, run)? {
        console.print(format_args!("stopped, and saved in {}; add --resume to go on", out.display()));
        return Ok(INTERRUPTED.into());
    }
    args.show_sample("after", &model, &setup, world, console)?;
    if recipe.adapters.merge {
        drop(model);
        world.on_rank_0(|| base.save_like(&merged(base, &out.join(RUN))?, out))?;
    }
    console.print(format_args!("saved in {}", out.display()));
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn out(&self) -> &Path {
        let saves_adapters = self.recipe.adapters.are_trained() && !self.recipe.adapters.merge;
        self.out.as_deref().unwrap_or(Path::new(if saves_adapters { "out/adapter" } else { "out/finetuned" }))
    }

    /// The data to train on, and any to validate with.
    fn read_data(&self, setup: &Setup, console: &Console) -> Result<(Dataset, Option<Dataset>)> {
        let lengths = Lengths { chat: self.recipe.length, text: self.recipe.length };
        let read = |path| data::prepare(path, &setup.tokenizer, lengths, console);
        let mut data = read(&self.data)?;
        let validation = match self.validation_split.filter(|&share| share > 0.0) {
            Some(share) => Some(data.hold_out(share)?),
            None => self.validation.as_deref().map(read).transpose()?,
        };
        Ok((data, validation))
    }

    /// What a resumed run must share with its start.
    fn settings(&self, setup: &Setup, data: &Dataset) -> Result<Map<String, Value>> {
        let mut settings: Map<_, _> = serde_json::from_value(serde_json::to_value(&self.recipe)?)?;
        settings.insert("dtype".into(), setup.dtype()?.as_str().into());
        settings.insert("validation-split".into(), self.validation_split.into());
        settings.insert(DATA.into(), data.totals().checksum.clone().finalize().into());
        Ok(settings)
    }

    fn check_memory(
        &self,
        model: &LanguageModel,
        data: &Dataset,
        pass: PassSize,
        memory: &Memory,
        console: &Console,
    ) -> Result<()> {
        let trainable = model.trainable_variables().iter().map(|variable| variable.elem_count()).sum();
        let dtype = model.dtype();
        let length = data.totals().longest - 1;
        let job = Job { config: model.config(), dtype, trainable, length, pass, recompute: self.recompute };
        memory.check_training(&job)?;
        console.note(format_args!(
            "training {trainable} of {} parameters in {} on {}, in about {}",
            model.parameter_count(),
            dtype.as_str(),
            device::describe(model.device()),
            gib(job.bytes())
        ));
        Ok(())
    }

    fn show_sample(
        &self,
        when: &str,
        model: &LanguageModel,
        setup: &Setup,
        world: &World,
        console: &Console,
    ) -> Result<()> {
        let Some(prompt) = self.prompt.as_ref().filter(|_| self.sample_tokens > 0 && world.rank() == 0) else {
            return Ok(());
        };
        let prompt = setup.tokenizer.encode_prompt(None, prompt)?;
        let generation = Generation { prompt: &prompt, max_tokens: self.sample_tokens, sampling: Sampling::default() };
        let mut answer = String::new();
        generation.run(model, &setup.tokenizer, |text| {
            answer.push_str(text);
            Ok(())
        })?;
        console.print(format_args!("{when}: {answer:?}"));
        Ok(())
    }
}

/// The setting that is the checksum of the data's tokens.
const DATA: &str = "data";

/// A flag that is newer than the run is not among the `earlier` settings, and isn't compared.
fn check_same(earlier: &Map<String, Value>, now: &Map<String, Value>) -> Result<()> {
    let show = |value: Option<&Value>| value.filter(|it| !it.is_null()).map_or("not given".into(), Value::to_string);
    let differs = |name: &str| earlier.get(name).is_some_and(|value| Some(value) != now.get(name));
    if let Some(name) = earlier.keys().find(|name| *name != DATA && differs(name)) {
        bail!("--{name} was {}, and now is {}", show(earlier.get(name)), show(now.get(name)))
    }
    if differs(DATA) {
        bail!("the data, the tokenizer or the template is not the one that it began with")
    }
    Ok(())
}
