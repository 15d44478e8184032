//! Runs the program on a tiny stored model. tests/pytorch/tune_cases.py wrote that, and transformers' answers for it.

mod common;
mod data;
mod folders;
#[cfg(feature = "hub")]
mod hub;
mod models;
#[cfg(unix)]
mod quantized;
mod resuming;
mod training;
