//! The report: one page with no script and no outside asset.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Mode;
use super::plots::{Axis, colour, lines};
use super::results::{Figures, Run};
use super::tables::{self, by_value, duration, first_case, mean};

/// The tables have the rest.
const MOST_BARS: usize = 24;

pub(super) fn page(runs: &[Run], swept: Option<&str>) -> String {
    let case = first_case(runs);
    let (first, all) = (&case[0], &case[0].all);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                title { "Intertie replay" }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                h1 { "Intertie replay" }
                p {
                    (all.service.jobs) " jobs at " (first.sites.len()) " sites with " (all.cpus) " CPUs; seed " (first.seed)
                    @if let Some((key, value)) = swept.zip(first.value.as_ref()) { "; " (key) " = " (value) }
                    "."
                    @if case.len() < runs.len() { " The sweep's plot and the table cover all " (runs.len()) " runs." }
                }
                .cards {
                    @for run in case {
                        .card style={ "border-color:" (colour(run.mode)) } {
                            (run.mode.name()) b { (duration(run.all.service.mean_wait_s)) } "mean wait"
                        }
                    }
                }
                .figures {
                    @if let Some(key) = swept { (figure("Mean wait over the sweep", sweep(runs, key))) }
                    (figure("Mean wait of each site's own jobs", bars(case, |site| site.service.mean_wait_s, duration)))
                    (figure("Utilisation of each site", bars(case, |site| site.utilisation, |part| format!("{:.1}%", part * 100.0))))
                    (figure("Jobs that started within a time", distribution(case)))
                    (figure("Waiting jobs over time", queue(case)))
                }
                @for table in tables::all(runs, swept) {
                    h2 { (table.title) }
                    .scroll {
                        table {
                            tr { @for heading in &table.headings { th { (heading) } } }
                            @for row in &table.rows { tr { @for cell in row { td { (cell) } } } }
                        }
                    }
                }
                @if !first.notes.is_empty() {
                    h2 { "About the logs" }
                    ul { @for note in &first.notes { li { (note) } } }
                }
            }
        }
    };
    page.into_string()
}

fn figure(title: &str, content: Markup) -> Markup {
    html! { section { h2 { (title) } (content) } }
}

fn bars(case: &[Run], of: fn(&Figures) -> f64, label: fn(f64) -> String) -> Markup {
    let sites = || case.iter().flat_map(|run| run.sites.iter().take(MOST_BARS));
    let most = sites().map(|site| of(&site.figures)).fold(f64::MIN_POSITIVE, f64::max);
    html! {
        .bars {
            @for (index, site) in case[0].sites.iter().take(MOST_BARS).enumerate() {
                span { (site.name) }
                div {
                    @for run in case {
                        @let value = of(&run.sites[index].figures);
                        .bar {
                            i style=(format!("width:{:.2}%;background:{}", value / most * 70.0, colour(run.mode))) {}
                            (label(value)) " " (run.mode.name())
                        }
                    }
                }
            }
        }
    }
}

fn whole(number: &f64) -> String {
    format!("{number:.0}")
}

/// Waits run from nothing to weeks, so each step of this axis is a larger unit.
const STEPS: [(f64, &str); 7] = [
    (1.0, "1 s"),
    (10.0, "10 s"),
    (60.0, "1 min"),
    (600.0, "10 min"),
    (3600.0, "1 h"),
    (86_400.0, "1 d"),
    (604_800.0, "7 d"),
];

fn distribution(case: &[Run]) -> Markup {
    let line = |run: &Run| {
        let waits = &run.all.service.waits[1..];
        let point = |tenth: usize| {
            let (step, part) = (tenth / 10, (tenth % 10) as f64 / 10.0);
            let limit = STEPS[step].0 * (STEPS[(step + 1).min(STEPS.len() - 1)].0 / STEPS[step].0).powf(part);
            (
                tenth as f64 / 10.0,
                100.0 * waits.partition_point(|wait| *wait <= limit) as f64 / waits.len() as f64,
            )
        };
        (run.mode, (0..=10 * (STEPS.len() - 1)).map(point).collect())
    };
    let x = Axis { title: "wait", ticks: STEPS.len(), label: &|step| STEPS[*step as usize].1.into() };
    PreEscaped(lines(
        x,
        Axis { title: "% of jobs", ticks: 6, label: &whole },
        &case.iter().map(line).collect::<Vec<_>>(),
    ))
}

fn queue(case: &[Run]) -> Markup {
    let label = |number: &f64| ((number * 100.0).round() / 100.0).to_string();
    let series: Vec<_> = case.iter().map(|run| (run.mode, run.queue.clone())).collect();
    PreEscaped(lines(
        Axis { title: "day", ticks: 10, label: &label },
        Axis { title: "jobs", ticks: 6, label: &label },
        &series,
    ))
}

fn sweep(runs: &[Run], key: &str) -> Markup {
    let groups = by_value(runs);
    let of = |mode| groups.iter().filter(move |group| group[0].mode == mode);
    let point = |(group, place): (&Vec<&Run>, u32)| {
        (f64::from(place), mean(group, |run| run.all.service.mean_wait_s) / 60.0)
    };
    let series = Mode::ALL.map(|mode| (mode, of(mode).zip(0..).map(point).collect()));
    let values: Vec<_> = of(runs[0].mode).map(|group| group[0].value.clone().unwrap_or_default()).collect();
    let label = |place: &f64| {
        values.get(*place as usize).filter(|_| place.fract() == 0.0).cloned().unwrap_or_default()
    };
    let x = Axis { title: key, ticks: values.len().clamp(2, 12), label: &label };
    PreEscaped(lines(
        x,
        Axis { title: "minutes", ticks: 6, label: &|minutes| format!("{minutes:.1}") },
        &series,
    ))
}
