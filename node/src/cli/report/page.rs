//! A month's figures as one HTML page that needs nothing else. maud escapes every value, so peers' names stay text.

use intertie_api_types::report::{ClosingBalance, DayView, ExchangeView, ReportView, WaitingView};
use intertie_protocol::Credits;
use jiff::civil::Date;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::charts::{Columns, Series, figure, key, percent};
use crate::screen::{plain, when};

const STYLE: &str = concat!(include_str!("../../charts.css"), include_str!("report.css"));
/// The page loads nothing and runs nothing, wherever it is opened.
const CONFINEMENT: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
/// The partners or VOs that get bars. The table beneath them has all.
const MOST_BARS: usize = 10;

/// Writes a date of the API in words, or as it is if it cannot be read.
fn date(text: &str, pattern: &str) -> String {
    text.parse::<Date>().map_or_else(|_| plain(text), |date| date.strftime(pattern).to_string())
}

fn sum<T>(rows: &[T], value: impl Fn(&T) -> f64) -> f64 {
    rows.iter().fold(0.0, |sum, row| sum + value(row))
}

/// The percentage of the available CPU-hours.
fn share(hours: f64, available: f64) -> f64 {
    if available > 0.0 { 100.0 * hours / available } else { 0.0 }
}

fn hours_saved(waiting: &WaitingView) -> String {
    figure(waiting.saved_ms as f64 / 3.6e6)
}

fn headlines(report: &ReportView) -> Markup {
    let used = sum(&report.days, |day| day.home_cpu_hours + day.guest_cpu_hours);
    let used = share(used, sum(&report.days, |day| day.available_cpu_hours));
    let tiles = [
        (
            if report.cpus > 0 { format!("{}%", figure(used)) } else { "none".into() },
            "of the site's CPUs in use",
        ),
        (figure(sum(&report.partners, |one| one.lent.cpu_hours)), "CPU-hours lent"),
        (figure(sum(&report.partners, |one| one.borrowed.cpu_hours)), "CPU-hours borrowed"),
        (hours_saved(&report.waiting), "hours of waiting saved, at most"),
    ];
    html! { .tiles { @for (value, meaning) in tiles { p { strong { (value) } span.faint { (meaning) } } } } }
}

fn utilisation(report: &ReportView) -> Markup {
    let (days, home, guests) =
        (&report.days, |day: &DayView| day.home_cpu_hours, |day: &DayView| day.guest_cpu_hours);
    let series = |class, meaning, hours: fn(&DayView) -> f64| Series {
        class,
        meaning,
        values: days.iter().map(|day| share(hours(day), day.available_cpu_hours)).collect(),
    };
    let all = format!("The pools' present CPUs: {}", figure(report.cpus as f64));
    let chart = Columns {
        summary: "The share of the site's CPUs that home jobs and guests held on each day",
        unit: "% of the site's CPUs",
        labels: days.iter().map(|day| date(&day.date, "%-d %b")).collect(),
        series: vec![series("home", "Home jobs", home), series("guests", "Guests", guests)],
        limit: Some((100.0, &all)),
    };
    html! {
        section {
            h2 { "Utilisation by day" }
            p {
                "Of the " (figure(sum(days, |day| day.available_cpu_hours))) " CPU-hours that the site's nodes had, its own jobs held "
                (figure(sum(days, home))) ", and guests from other sites held " (figure(sum(days, guests))) "."
            }
            @if report.cpus > 0 { (chart) } @else { p { "The site has no pool now, so there is nothing to compare that with." } }
            p.note {
                "Jobs that a batch system ran for its own users, without Intertie, are not counted. "
                "A reservation counts for all of its time, and the jobs in it are not counted again."
            }
        }
    }
}

fn bars(rows: &[ExchangeView]) -> Markup {
    let longest = rows
        .iter()
        .map(|row| row.lent.cpu_hours.max(row.borrowed.cpu_hours))
        .fold(f64::MIN_POSITIVE, f64::max);
    html! {
        p.unit { "CPU-hours" @if rows.len() > MOST_BARS { " of the largest " (MOST_BARS) } }
        .bars {
            @for row in rows.iter().take(MOST_BARS) {
                span { (plain(&row.name)) }
                svg role="img" aria-label="The table below has the same figures." {
                    @for (class, hours, y) in [("guests", row.lent.cpu_hours, 0), ("home", row.borrowed.cpu_hours, 16)] {
                        rect class=(class) y=(y) width=(percent(hours / longest)) height="14" {}
                        text.faint x=(percent(hours / longest)) dx="5" y=(y + 12) { (figure(hours)) }
                    }
                }
            }
        }
        (key(&[("guests", "Lent"), ("home", "Borrowed")]))
    }
}

fn exchanges(kind: &str, rows: &[ExchangeView], note: &str) -> Markup {
    let columns: [fn(&ExchangeView) -> f64; 4] = [
        |one| one.lent.cpu_hours,
        |one| one.borrowed.cpu_hours,
        |one| one.lent.gpu_hours,
        |one| one.borrowed.gpu_hours,
    ];
    html! {
        section {
            h2 { "Lent and borrowed, by " (kind) }
            @if rows.is_empty() { p { "Nothing was lent or borrowed." } } @else {
                (bars(rows))
                table.hours {
                    thead { tr {
                        td {}
                        @for unit in ["CPU-hours", "GPU-hours"] { @for way in ["lent", "borrowed"] { th scope="col" { (unit) br; (way) } } }
                    } }
                    tbody {
                        @for row in rows {
                            tr { th scope="row" { (plain(&row.name)) } @for column in columns { td { (figure(column(row))) } } }
                        }
                        @if rows.len() > 1 {
                            tr.total { th scope="row" { "In all" } @for column in columns { td { (figure(sum(rows, column))) } } }
                        }
                    }
                }
                p.note { (note) }
            }
        }
    }
}

fn waiting(waiting: &WaitingView) -> Markup {
    let rows = [
        ("Had a planned start at home", waiting.jobs),
        ("Were too far back in the queue to have one", waiting.unplanned),
        ("Could never have run at home", waiting.impossible),
    ];
    html! {
        section {
            h2 { "Waiting saved" }
            @if rows.iter().all(|(_, count)| *count == 0) { p { "None of this site's jobs started at a partner." } } @else {
                p { "Partners spared this site's jobs up to " strong { (hours_saved(waiting)) " hours" } " of waiting." }
                table {
                    thead { tr { th.first scope="col" { "Jobs that started at a partner, and" } th scope="col" { "Jobs" } } }
                    tbody { @for (meaning, count) in rows { tr { th scope="row" { (meaning) } td { (figure(count as f64)) } } } }
                }
                p.note {
                    "The hours are those of the first row: how much later each job was planned to start at home. They are an "
                    "upper estimate, since the plan goes by time limits, and most jobs end sooner."
                }
            }
        }
    }
}

fn balances(report: &ReportView) -> Markup {
    let row = |ClosingBalance { partner, balance, .. }: &ClosingBalance| {
        // A hundredth of a credit is as fine as a reader needs, but a smaller debt must not look like none.
        let cents = (balance.saturating_abs().saturating_add(5000)) / 10_000;
        let sum = match cents {
            0 => Credits(balance.abs()).to_string(),
            _ => format!("{}.{:02}", figure((cents / 100) as f64), cents % 100),
        };
        let who = match balance {
            0 => "Even",
            1.. => "Owes this site",
            _ => "Is owed by this site",
        };
        html! { tr { th scope="row" { (plain(partner)) } td.first { (who) } td { (sum) } } }
    };
    html! {
        section {
            h2 { @if report.is_over { "Balances at the month's end" } @else { "Balances so far" } }
            @if report.balances.is_empty() { p { "The site has no partner." } } @else {
                table {
                    thead { tr { th.first scope="col" { "Partner" } th.first scope="col" { "Balance" } th scope="col" { "Credits" } } }
                    tbody { @for one in &report.balances { (row(one)) } }
                }
                p.note { "A balance runs from the day that the two sites met. A job is charged when it has ended." }
            }
        }
    }
}

pub(super) fn write(report: &ReportView) -> String {
    let month = date(&format!("{}-01", report.month), "%B %Y");
    let title = format!("{}: {month}{}", plain(&report.site), if report.is_over { "" } else { ", so far" });
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="content-security-policy" content=(CONFINEMENT);
                title { (title) }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body { main {
                h1 { (title) }
                p.faint {
                    "Computing that this site shared through Intertie. Days begin in the time zone " (plain(&report.time_zone)) "."
                    @if !report.is_over { " The figures go up to " (plain(&when(&report.until)).replace('T', " ").replace('Z', " UTC")) "." }
                }
                (headlines(report))
                (utilisation(report))
                (exchanges("partner", &report.partners, "Jobs that only passed through this site are neither lent nor borrowed."))
                (exchanges("VO", &report.vos, "These are the same hours, by the virtual organisation (VO) whose jobs used them."))
                (waiting(&report.waiting))
                (balances(report))
            } }
        }
    };
    page.into_string()
}
