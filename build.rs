//! Tells the crate whether it is being optimised.
//!
//! The SIMD code must be inlined to be fast. Without optimisation, that same inlining gives every temporary of a long
//! formula a stack slot of its own, which overflows a thread's stack and is slow to compile.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(optimised)");
    if std::env::var("OPT_LEVEL").is_ok_and(|level| level != "0") {
        println!("cargo::rustc-cfg=optimised");
    }
}
