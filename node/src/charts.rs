//! Charts for the dashboard and the report, as SVG that needs no script and no inline style.
//!
//! A chart has no `viewBox`. Its coordinates are percentages, so it takes any width while its text keeps its size.
//! `charts.css` has the colours, and the margins into which the labels reach.

use maud::{Markup, Render, html};

/// The most labels beneath a chart. A phone shows every second one.
const MOST_MARKS: usize = 8;

/// One layer of every column.
pub(crate) struct Series<'a> {
    /// The CSS class that gives its colour: `home`, `guests`, `reserved` or `other`.
    pub(crate) class: &'a str,
    pub(crate) meaning: &'a str,
    /// A value for each column. One that is missing counts as zero.
    pub(crate) values: Vec<f64>,
}

/// Stacked columns, with the first series at the bottom.
pub(crate) struct Columns<'a> {
    /// What the chart shows, for those who cannot see it.
    pub(crate) summary: &'a str,
    /// The unit of the values, such as `CPU-hours`. It is written above the chart.
    pub(crate) unit: &'a str,
    /// A label for each column, of about six characters.
    pub(crate) labels: Vec<String>,
    pub(crate) series: Vec<Series<'a>>,
    /// A level that is drawn as a dashed line, with its meaning.
    pub(crate) limit: Option<(f64, &'a str)>,
}

/// Writes a share of the chart's width or height as a coordinate.
pub(crate) fn percent(share: f64) -> String {
    format!("{:.2}%", share * 100.0)
}

/// Writes a number with commas between its thousands, and with decimals only while it is small.
pub(crate) fn figure(value: f64) -> String {
    if value > 0.0 && value < 0.005 {
        return "<0.01".into();
    }
    if value < 100.0 {
        let decimals = if value < 10.0 { 2 } else { 1 };
        return format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').into();
    }
    let mut digits = format!("{value:.0}");
    for place in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(place, ',');
    }
    digits
}

/// A line across the chart at this share of its height, with its value in the left margin.
pub(crate) fn level(share: f64, value: f64) -> Markup {
    let y = percent(1.0 - share);
    let (size, suffix) =
        [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|unit| value >= unit.0).unwrap_or((1.0, ""));
    html! {
        line.grid x1="0" x2="100%" y1=(y) y2=(y) {}
        text.faint x="-6" y=(y) dy="4" text-anchor="end" { (figure(value / size)) (suffix) }
    }
}

/// The label with this number beneath the chart, at this share of its width.
pub(crate) fn mark(number: usize, share: f64, label: &str) -> Markup {
    html! { text.faint.minor[number % 2 == 1] x=(percent(share)) y="100%" dy="18" text-anchor="middle" { (label) } }
}

/// What each colour of a picture stands for, by its class.
pub(crate) fn key(colours: &[(&str, &str)]) -> Markup {
    html! { ul.key { @for (class, meaning) in colours { li { span class={ "swatch " (class) } {} (meaning) } } } }
}

/// The round distance between levels with which at most five of them reach `highest`.
fn step_for(highest: f64) -> f64 {
    let least = (highest / 5.0).max(0.01);
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .map(|factor| factor * power)
        .into_iter()
        .find(|step| *step >= least)
        .unwrap_or(10.0 * power)
}

impl Series<'_> {
    fn at(&self, column: usize) -> f64 {
        self.values.get(column).copied().filter(|value| value.is_finite()).unwrap_or(0.0).max(0.0)
    }
}

impl Columns<'_> {
    /// The height that the first `layers` series have together in a column.
    fn height(&self, column: usize, layers: usize) -> f64 {
        self.series[..layers].iter().map(|series| series.at(column)).sum()
    }
}

impl Render for Columns<'_> {
    fn render(&self) -> Markup {
        let (count, limit) = (self.labels.len(), self.limit.map_or(0.0, |limit| limit.0));
        let highest = (0..count).map(|column| self.height(column, self.series.len())).fold(limit, f64::max);
        let step = step_for(if highest > 0.0 { highest } else { 5.0 });
        // A sum that exceeds a level only by its rounding error must not add another level.
        let levels = (highest / step - 1e-9).ceil().max(1.0) as u32;
        let (top, width) = (step * f64::from(levels), 1.0 / count.max(1) as f64);
        let mut colours: Vec<_> = self.series.iter().map(|series| (series.class, series.meaning)).collect();
        colours.extend(self.limit.map(|(_, meaning)| ("limit", meaning)));
        html! {
            p.unit { (self.unit) }
            svg.chart role="img" aria-label=(self.summary) {
                @for index in 0..=levels { (level(f64::from(index) / f64::from(levels), step * f64::from(index))) }
                @for (column, label) in self.labels.iter().enumerate() {
                    @for (layer, series) in self.series.iter().enumerate().filter(|(_, one)| one.at(column) > 0.0) {
                        rect class=(series.class) x=(percent((column as f64 + 0.12) * width)) width=(percent(0.76 * width))
                            y=(percent(1.0 - self.height(column, layer + 1) / top)) height=(percent(series.at(column) / top)) {
                            title { (label) ", " (series.meaning) ": " (figure(series.at(column))) " " (self.unit) }
                        }
                    }
                }
                @if self.limit.is_some() {
                    @let y = percent(1.0 - limit / top);
                    line.limit x1="0" x2="100%" y1=(y) y2=(y) {}
                }
                @let marked = self.labels.iter().enumerate().step_by(count.div_ceil(MOST_MARKS).max(1));
                @for (number, (column, label)) in marked.enumerate() { (mark(number, (column as f64 + 0.5) * width, label)) }
            }
            (key(&colours))
        }
    }
}
