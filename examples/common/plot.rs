//! Line charts as SVG.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// One chart.
pub struct Panel {
    pub title: String,
    /// What the horizontal and the vertical axis show.
    pub axes: [&'static str; 2],
    /// Each line's name and points. Points that are not finite are left out.
    pub lines: Vec<(String, Vec<(f64, f64)>)>,
}

/// Draws `panels`, each of `size` pixels, in rows of `columns`. They share the first one's legend.
pub fn draw(path: impl AsRef<Path>, panels: &[Panel], columns: usize, size: (u32, u32)) -> Result<()> {
    let rows = panels.len().div_ceil(columns);
    let canvas = SVGBackend::new(path.as_ref(), (size.0 * columns as u32, size.1 * rows as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    for (index, (area, Panel { title, axes, lines })) in
        canvas.split_evenly((rows, columns)).iter().zip(panels).enumerate()
    {
        let finite =
            |points: &[(f64, f64)]| Vec::from_iter(points.iter().copied().filter(|(x, y)| (x + y).is_finite()));
        let (xs, mut ys): (Vec<f64>, Vec<f64>) = lines.iter().flat_map(|(_, points)| finite(points)).unzip();
        ys.push(0.0);
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 17))
            .margin(10)
            .x_label_area_size(if axes[0].is_empty() { 20 } else { 40 })
            .y_label_area_size(if axes[1].is_empty() { 30 } else { 50 })
            .build_cartesian_2d(extent(&xs, 0.0), extent(&ys, 0.05))?;
        let tidy = |value: &f64| format!("{}", (value * 1e6).round() / 1e6 + 0.0);
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(8).y_labels(6).max_light_lines(0).bold_line_style(BLACK.mix(0.1));
        mesh.x_label_formatter(&tidy).y_label_formatter(&tidy).x_desc(axes[0]).y_desc(axes[1]).draw()?;
        for ((name, points), colour) in lines.iter().zip(COLOURS.iter().cycle()) {
            let style = colour.stroke_width(2);
            let series = chart.draw_series(LineSeries::new(finite(points), style))?;
            series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
        }
        if index == 0 {
            chart.configure_series_labels().position(SeriesLabelPosition::UpperMiddle).draw()?;
        }
    }
    Ok(canvas.present()?)
}

fn extent(values: &[f64], margin: f64) -> Range<f64> {
    let low = values.iter().copied().reduce(f64::min).unwrap_or(0.0);
    let high = values.iter().copied().reduce(f64::max).filter(|&high| high > low).unwrap_or(low + 1.0);
    low - margin * (high - low)..high + margin * (high - low)
}
