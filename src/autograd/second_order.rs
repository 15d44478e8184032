//! candle's switch for higher derivatives.

/// Whether candle keeps the graph of the backward pass, for higher derivatives. It too asks once per thread.
pub fn keeps_backward_graph() -> bool {
    thread_local! {
        static KEEPS: bool =
            std::env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|text| !text.is_empty() && text != "0");
    }
    KEEPS.with(|keeps| *keeps)
}
