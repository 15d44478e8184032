//! The losses as a chart in SVG.

use anyhow::Result;
use plotters::prelude::*;

use super::metrics::Metric;

/// A longer run's training losses are averaged down to about this many.
const MAX_POINTS: usize = 500;
/// Two of Okabe and Ito's colours, which stay apart for colour-blind readers.
const BLUE: RGBColor = RGBColor(0, 114, 178);
const ORANGE: RGBColor = RGBColor(213, 94, 0);

type Points = Vec<(f64, f64)>;

/// The chart of a run that has `steps` in all.
pub fn draw(metrics: impl Iterator<Item = Metric>, steps: usize) -> Result<String> {
    let [training, validation] = points(metrics, steps.div_ceil(MAX_POINTS));
    let highest = training.iter().chain(&validation).map(|&(_, loss)| loss).fold(f64::MIN_POSITIVE, f64::max);

    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (720, 400)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&canvas)
            .margin(16)
            .x_label_area_size(40)
            .y_label_area_size(50)
            .build_cartesian_2d(0.0..steps.max(1) as f64, 0.0..1.05 * highest.max(1e-3))?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.1)).x_labels(steps.clamp(1, 9) + 1);
        mesh.x_label_formatter(&|step| format!("{step:.0}")).x_desc("step").y_desc("loss").draw()?;
        for (name, points, colour) in [("training", training, BLUE), ("validation", validation, ORANGE)] {
            if !points.is_empty() {
                let style = colour.stroke_width(2);
                let series = chart.draw_series(LineSeries::new(points, style))?;
                series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
            }
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).draw()?;
        canvas.present()?;
    }
    Ok(svg)
}

/// Those of training, each the mean of up to `stride` steps, and those of validation.
fn points(metrics: impl Iterator<Item = Metric>, stride: usize) -> [Points; 2] {
    let mut losses = Vec::new();
    let mut validation = Vec::new();
    for metric in metrics {
        match metric {
            Metric::Step { step, loss, .. } => losses.push((step as f64, loss)),
            Metric::Validation { step, validation_loss } => validation.push((step as f64, validation_loss)),
        }
    }
    let mean = |points: &[(f64, f64)]| {
        let (steps, losses) = points.iter().fold((0.0, 0.0), |sum, point| (sum.0 + point.0, sum.1 + point.1));
        (steps / points.len() as f64, losses / points.len() as f64)
    };
    [losses.chunks(stride.max(1)).map(mean).collect(), validation]
}
