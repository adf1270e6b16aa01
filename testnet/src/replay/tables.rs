//! Results as tables: for the terminal, for the report, and as CSV.

use std::io::Write;

use anyhow::Result;
use intertie::screen::{plain, table};
use intertie_protocol::Span;

use super::Mode;
use super::results::{Figures, Run, Service, Trace};
use super::setting::Setting;
use crate::workload::Workload;

/// A table shows the VOs that used most.
const MOST_VOS: usize = 20;

pub(super) struct Table {
    pub(super) title: String,
    pub(super) headings: Vec<String>,
    pub(super) rows: Vec<Vec<String>>,
}

/// In the unit that people would use.
pub(crate) fn duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        ..172_800.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.1} d", seconds / 86_400.0),
    }
}

const SERVICE: [&str; 7] = ["jobs", "unfinished", "mean wait", "median", "95th", "slowdown", "borrowed"];
const SITE: [&str; 5] = ["lent", "wasted", "utilisation", "refusals", "messages"];

fn service(of: &Service) -> Vec<String> {
    let waits = [of.mean_wait_s, of.median_wait_s, of.p95_wait_s].map(duration);
    let rest = [format!("{:.2}", of.mean_bounded_slowdown), format!("{:.0}", of.cpu_hours_borrowed)];
    [[of.jobs, of.unfinished].map(|count| count.to_string()).as_slice(), &waits, &rest].concat()
}

fn vo(of: &Service) -> Vec<String> {
    [service(of), vec![format!("{:.0}", of.cpu_hours_in_window)]].concat()
}

fn site(of: &Figures) -> Vec<String> {
    let own = [
        format!("{:.0}", of.cpu_hours_lent),
        format!("{:.0}", of.cpu_hours_wasted),
        format!("{:.1}%", of.utilisation * 100.0),
        of.refusals.to_string(),
        of.messages.to_string(),
    ];
    [service(&of.service), own.into()].concat()
}

fn owned(headings: &[&[&str]]) -> Vec<String> {
    headings.concat().into_iter().map(str::to_owned).collect()
}

/// The runs that share the first one's value and seed.
pub(super) fn first_case(runs: &[Run]) -> &[Run] {
    runs.chunk_by(|one, other| one.mode < other.mode).next().unwrap_or_default()
}

/// The runs of each value and mode, over the seeds.
pub(super) fn by_value(runs: &[Run]) -> Vec<Vec<&Run>> {
    let of_mode =
        |runs: &[Run], mode| (0..runs.len()).filter(|index| runs[*index].mode == mode).collect::<Vec<_>>();
    let values = runs.chunk_by(|one, other| one.value == other.value);
    let groups = values.flat_map(|runs| {
        Mode::ALL.map(|mode| of_mode(runs, mode).into_iter().map(|index| &runs[index]).collect::<Vec<_>>())
    });
    groups.filter(|group| !group.is_empty()).collect()
}

pub(super) fn mean(runs: &[&Run], of: impl Fn(&Run) -> f64) -> f64 {
    runs.iter().map(|run| of(run)).sum::<f64>() / runs.len() as f64
}

fn sweep(runs: &[Run], swept: Option<&str>) -> Table {
    let names: Vec<_> = runs[0].sites.iter().take(8).map(|site| site.name.as_str()).collect();
    let row = |group: Vec<&Run>| {
        let waits = || group.iter().map(|run| run.all.service.mean_wait_s);
        let range = format!(
            "{} to {}",
            duration(waits().fold(f64::MAX, f64::min)),
            duration(waits().fold(0.0, f64::max))
        );
        let all = [
            group[0].mode.name().into(),
            group.len().to_string(),
            format!("{:.0}", mean(&group, |run| run.all.service.unfinished as f64).ceil()),
            duration(mean(&group, |run| run.all.service.mean_wait_s)),
            range,
            duration(mean(&group, |run| run.all.service.mean_turnaround_s)),
            format!("{:.2}", mean(&group, |run| run.all.service.mean_bounded_slowdown)),
            format!("{:.1}%", mean(&group, |run| run.all.utilisation) * 100.0),
        ];
        let sites = (0..names.len())
            .map(|site| duration(mean(&group, |run| run.sites[site].figures.service.mean_wait_s)));
        group[0].value.clone().into_iter().chain(all).chain(sites).collect()
    };
    Table {
        title: "Means over the seeds, and the mean wait of each site's own jobs".into(),
        headings: owned(&[
            swept.as_slice(),
            &["mode", "seeds", "unfinished", "mean wait", "range", "turnaround", "slowdown", "utilisation"],
            &names,
        ]),
        rows: by_value(runs).into_iter().map(row).collect(),
    }
}

fn details(runs: &[Run]) -> Vec<Table> {
    let row = |name: &str, run: &Run, cells: Vec<String>| {
        [vec![name.into(), run.mode.name().into()], cells].concat()
    };
    let sites = (0..runs[0].sites.len()).flat_map(|index| {
        runs.iter().map(move |run| row(&run.sites[index].name, run, site(&run.sites[index].figures)))
    });
    let mut tables = vec![Table {
        title: "By home site; borrowed, lent and wasted are CPU-hours".into(),
        headings: owned(&[&["site", "mode"], &SERVICE, &SITE]),
        rows: runs.iter().map(|run| row("(all)", run, site(&run.all))).chain(sites).collect(),
    }];
    let vos = &runs[0].vos;
    if !vos.iter().all(|vo| runs[0].sites.iter().any(|site| site.name == vo.name)) {
        let mut largest: Vec<_> = (0..vos.len()).collect();
        largest.sort_by(|one, other| vos[*other].figures.cpu_hours.total_cmp(&vos[*one].figures.cpu_hours));
        let rows = |index: usize| {
            runs.iter().map(move |run| row(&vos[index].name, run, vo(&run.vos[index].figures)))
        };
        tables.push(Table {
            title: if vos.len() > MOST_VOS {
                format!("The {MOST_VOS} VOs that used most, of {}", vos.len())
            } else {
                "By VO".into()
            },
            headings: owned(&[&["vo", "mode"], &SERVICE, &["used in window"]]),
            rows: largest.into_iter().take(MOST_VOS).flat_map(rows).collect(),
        });
    }
    tables
}

pub(super) fn all(runs: &[Run], swept: Option<&str>) -> Vec<Table> {
    if swept.is_none() && first_case(runs).len() == runs.len() {
        details(runs)
    } else {
        vec![sweep(runs, swept)]
    }
}

pub(super) fn terminal(runs: &[Run], swept: Option<&str>) -> String {
    let text = |Table { title, headings, rows }| {
        let headings: Vec<_> = headings.iter().map(String::as_str).collect();
        format!("{title}\n{}", table(&headings, rows))
    };
    all(runs, swept).into_iter().map(text).collect::<Vec<_>>().join("\n\n")
}

const CSV_HEADER: &str =
    "mode,seed,value,home,job,vo,cpus,limit_s,submit_s,state,site,start_s,end_s,wait_s\n";

/// A spreadsheet would take a cell that begins like a formula for one.
fn inert(text: &str) -> String {
    let text = plain(text);
    if text.starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

pub(super) fn csv_rows(
    setting: &Setting,
    mode: Mode,
    workloads: &[Workload],
    trace: &Trace,
) -> Result<Vec<u8>> {
    let mut rows = csv::Writer::from_writer(Vec::new());
    let value = inert(setting.value.as_deref().unwrap_or_default());
    for traced in &trace.jobs {
        let (job, home, stay) = (traced.arrival(workloads), &setting.sites[traced.home], traced.stay());
        let asked = (job.cpus, job.estimate.as_seconds(), job.submit.as_seconds());
        let times = stay.map(|stay| {
            [stay.start, stay.end, Span(stay.start.0 - job.submit.0)].map(|span| Some(span.as_seconds()))
        });
        let site = stay.map(|stay| &setting.sites[stay.site].name);
        let names = (&home.name, inert(&job.id), inert(&home.vo(job)));
        rows.serialize((
            mode,
            setting.seed,
            &value,
            names,
            asked,
            traced.fate,
            site,
            times.unwrap_or_default(),
        ))?;
    }
    Ok(rows.into_inner()?)
}

pub(super) fn write_csv(mut file: impl Write, rows: &[Vec<u8>]) -> std::io::Result<()> {
    file.write_all(CSV_HEADER.as_bytes())?;
    rows.iter().try_for_each(|rows| file.write_all(rows))
}
