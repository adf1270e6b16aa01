//! Line plots as SVG.

use plotters::prelude::*;

use super::Mode;

/// Told apart with any common colour blindness.
const COLOURS: [RGBColor; 4] =
    [RGBColor(213, 94, 0), RGBColor(0, 114, 178), RGBColor(130, 130, 130), RGBColor(0, 158, 115)];

pub(super) fn colour(mode: Mode) -> String {
    let RGBColor(red, green, blue) = COLOURS[mode as usize];
    format!("rgb({red},{green},{blue})")
}

/// An axis from zero.
pub(super) struct Axis<'a> {
    pub(super) title: &'a str,
    pub(super) ticks: usize,
    pub(super) label: &'a dyn Fn(&f64) -> String,
}

pub(super) fn lines(x: Axis, y: Axis, series: &[(Mode, Vec<(f64, f64)>)]) -> String {
    let most =
        |of: fn(&(f64, f64)) -> f64| series.iter().flat_map(|line| &line.1).map(of).fold(1.0, f64::max);
    let mut svg = String::new();
    let mut draw = || -> Result<(), Box<dyn std::error::Error>> {
        let area = SVGBackend::with_string(&mut svg, (560, 320)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(72)
            .build_cartesian_2d(0.0..most(|point| point.0), 0.0..most(|point| point.1) * 1.02)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(228, 228, 228))
            .label_style(("sans-serif", 15))
            .x_desc(x.title)
            .y_desc(y.title)
            .x_labels(x.ticks)
            .y_labels(y.ticks)
            .x_label_formatter(x.label)
            .y_label_formatter(y.label)
            .draw()?;
        for (mode, points) in series {
            let line = LineSeries::new(points.iter().copied(), COLOURS[*mode as usize].stroke_width(2));
            chart.draw_series(line.point_size(if points.len() < 30 { 3 } else { 0 }))?;
        }
        Ok(area.present()?)
    };
    draw().expect("a string can be drawn on");
    svg
}
