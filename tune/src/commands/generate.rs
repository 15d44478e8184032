//! `candle-tune generate`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_layers::parallel::World;

use super::setup::{ModelFlags, today};
use crate::console::Console;
use crate::flags::{between, count, non_negative};
use crate::generation::{End, Generation, Sampling};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// What the user says [default: all of stdin]
    #[arg(value_name = "PROMPT")]
    text: Option<String>,
    /// The same, as a flag
    #[arg(long, conflicts_with = "text", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A system message to put first
    #[arg(long, allow_hyphen_values = true)]
    system: Option<String>,
    /// A folder of LoRA adapters to put on the model
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// The most tokens to generate
    #[arg(long, default_value_t = 256)]
    max_tokens: usize,
    /// With 0, the likeliest token is always taken [default: 0, or 1 with --top-k or --top-p]
    #[arg(long, value_parser = non_negative())]
    temperature: Option<f64>,
    /// Draw from only this many of the likeliest tokens
    #[arg(long, value_parser = count(1 << 30))]
    top_k: Option<usize>,
    /// Draw from only the fewest likeliest tokens whose chances add up to this
    #[arg(long, value_parser = between(0.0, 1.0))]
    top_p: Option<f64>,
    /// The seed of the draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn run(args: &Args, world: &World, console: &Console) -> Result<()> {
    ensure!(world.size() == 1, "generate runs on one process");
    let prompt = args.text.clone().or(args.prompt.clone()).map_or_else(prompt_from_stdin, Ok)?;
    let adapter = args.adapter.as_deref();
    let setup = args.model.open(adapter, today(), world, console)?;
    let prompt = setup.tokenizer.encode_prompt(args.system.as_deref(), &prompt)?;
    let model = setup.load(adapter)?;

    let &Args { max_tokens, top_k, top_p, seed, .. } = args;
    let temperature = args.temperature.unwrap_or(if top_k.is_some() || top_p.is_some() { 1.0 } else { 0.0 });
    let generation = Generation { prompt: &prompt, max_tokens, sampling: Sampling { temperature, top_k, top_p, seed } };
    let mut stdout = io::stdout();
    let end = generation.run(&model, &setup.tokenizer, |text| {
        stdout.write_all(text.as_bytes())?;
        Ok(stdout.flush()?)
    })?;
    writeln!(stdout)?;
    if end == End::Limit {
        console.note(format_args!("(cut off at --max-tokens {max_tokens})"));
    }
    Ok(())
}

fn prompt_from_stdin() -> Result<String> {
    ensure!(!io::stdin().is_terminal(), "give a prompt after the model, or on stdin");
    let text = io::read_to_string(io::stdin()).context("stdin")?;
    let prompt = text.trim_end_matches(['\r', '\n']);
    ensure!(!prompt.is_empty(), "give a prompt after the model, or on stdin");
    Ok(prompt.into())
}
