//! The instruction sets that figures are given for, and how both sides are held to one.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::Result;
use candle_layers::testing::InstructionSet;
use serde_json::Value;

use super::turns::Step;
use super::{Args, Peer, ROUNDS, median_seconds, threads};

const OUR_VARIABLE: &str = "CANDLE_LAYERS_SIMD";
const PYTORCH_ON_AVX2: [(&str, &str); 3] =
    [("ATEN_CPU_CAPABILITY", "avx2"), ("ONEDNN_MAX_CPU_ISA", "AVX2"), ("MKL_ENABLE_INSTRUCTIONS", "AVX2")];

#[derive(Clone, Copy)]
pub struct Simd {
    key: &'static str,
    pub instructions: InstructionSet,
}

impl Simd {
    /// The machine's, from the narrowest to the widest, or the one that `CANDLE_LAYERS_SIMD` names.
    pub fn all() -> Vec<Self> {
        let wanted = std::env::var(OUR_VARIABLE).ok();
        let sets = InstructionSet::available().into_iter().map(|(key, instructions)| Self { key, instructions });
        let is_wanted = |set: &Self| wanted.as_ref().map_or(set.instructions.is_simd(), |key| key == set.key);
        sets.rev().filter(is_wanted).collect()
    }

    pub fn name(self) -> String {
        self.key.to_uppercase().replace("512", "-512")
    }

    /// A heading for each of `columns` under each set.
    pub fn headings(columns: &[&str]) -> Vec<String> {
        Self::all().iter().flat_map(|set| columns.iter().map(|column| format!("{}: {column}", set.name()))).collect()
    }

    /// A command in which both our kernels and PyTorch's are held to the set.
    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env(OUR_VARIABLE, self.key);
        if self.key == "avx2" {
            command.envs(PYTORCH_ON_AVX2);
        }
        command
    }

    /// This benchmark's own program, as one of its contenders.
    pub fn child(self, contender: &str) -> Result<Command> {
        let mut command = self.command(std::env::current_exe()?);
        command.args(["--child", contender]);
        Ok(command)
    }

    pub fn pytorch(self, python: &str, script: &str) -> Command {
        let mut command = self.command(python);
        command.args([script, &threads().to_string()]);
        command
    }
}

/// A set, and a PyTorch that is held to it, for a benchmark that times our side in its own process.
pub struct Side {
    set: Simd,
    pytorch: Option<Peer>,
}

impl Side {
    /// The script must print a line once it has started.
    pub fn all(args: &Args, script: &str) -> Result<Vec<Self>> {
        let start = |set: Simd| {
            let mut pytorch =
                args.python.as_ref().map(|python| Peer::start(&mut set.pytorch(python, script))).transpose()?;
            pytorch.as_mut().map(Peer::receive).transpose()?;
            Ok(Self { set, pytorch })
        };
        Simd::all().into_iter().map(start).collect()
    }

    /// Our best seconds and PyTorch's on each side, over turns of `budget` seconds. `request` is PyTorch's.
    pub fn take_turns(sides: &mut [Self], budget: f64, mut ours: Step, mut request: Value) -> Result<Vec<[f64; 2]>> {
        request["budget"] = budget.into();
        let mut best = vec![[f64::NAN; 2]; sides.len()];
        for _ in 0..ROUNDS {
            for (Self { set, pytorch }, [our_best, their_best]) in sides.iter_mut().zip(&mut best) {
                *our_best = our_best.min(set.instructions.force(|| median_seconds(budget, &mut ours))?);
                if let Some(pytorch) = pytorch {
                    *their_best = their_best.min(pytorch.ask(&request)?[0]);
                }
            }
        }
        Ok(best)
    }
}
