//! Ganglia's XML, from gmond, gmetad or a dump of either.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use quick_xml::events::{BytesStart, Event};
use serde::Serialize;

const LARGEST: u64 = 512 << 20;
const PATIENCE: Duration = Duration::from_secs(30);
const DEEPEST: usize = 64;

/// A host, or a cluster or grid of which only sums are known.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Reading {
    pub(crate) name: String,
    /// `host` or `summary`.
    pub(crate) kind: &'static str,
    pub(crate) cluster: Option<String>,
    pub(crate) up: u64,
    pub(crate) down: u64,
    pub(crate) cpus: Option<u64>,
    pub(crate) speed_mhz: Option<u64>,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) free_memory_bytes: Option<u64>,
    pub(crate) load: Option<f64>,
}

impl Reading {
    /// `hosts` is how many the value is the sum of.
    fn note(&mut self, metric: &str, value: f64, hosts: f64) {
        match metric {
            "cpu_num" => self.cpus = Some(value as u64),
            "cpu_speed" => self.speed_mhz = Some((value / hosts.max(1.0)) as u64),
            "mem_total" => self.memory_bytes = Some((value * 1024.0) as u64),
            "mem_free" => self.free_memory_bytes = Some((value * 1024.0) as u64),
            "load_one" => self.load = Some(value),
            _ => {}
        }
    }
}

/// Either sends all that it knows, and hangs up.
pub(crate) fn fetch(address: &str) -> Result<Vec<Reading>> {
    let download = || -> Result<_> {
        let mut places =
            address.to_socket_addrs()?.map(|place| TcpStream::connect_timeout(&place, PATIENCE / 6));
        let first = places.next().context("it has no address")?;
        let mut stream = first.or_else(|error| places.find_map(Result::ok).ok_or(error))?;
        stream.set_read_timeout(Some(PATIENCE / 3))?;
        let (mut bytes, begun) = (Vec::new(), Instant::now());
        while (&mut stream).take(64 << 10).read_to_end(&mut bytes)? > 0 && bytes.len() as u64 <= LARGEST {
            ensure!(begun.elapsed() < PATIENCE, "it was still sending after 30s");
        }
        read(bytes.as_slice())
    };
    download().with_context(|| format!("cannot read Ganglia at {address}"))
}

pub(crate) fn read(from: impl Read) -> Result<Vec<Reading>> {
    let mut bytes = Vec::new();
    ensure!(from.take(LARGEST + 1).read_to_end(&mut bytes)? as u64 <= LARGEST, "it is larger than 512M");
    let (text, ..) = encoding_rs::WINDOWS_1252.decode(&bytes);
    // A dump may begin with what telnet printed, and the DTD says nothing that is needed.
    let start =
        text.find("<GANGLIA_XML").context("it has no <GANGLIA_XML>; give what gmond or gmetad sends")?;
    let mut reader = quick_xml::Reader::from_str(&text[start..]);
    let (mut open, mut readings) = (Vec::<Option<Reading>>::new(), Vec::new());
    loop {
        let event = reader.read_event();
        let line = || {
            1 + text
                .bytes()
                .take(start + reader.buffer_position() as usize)
                .filter(|byte| *byte == b'\n')
                .count()
        };
        let event = event.with_context(|| format!("line {}", line()))?;
        if let Event::Start(element) | Event::Empty(element) = &event {
            ensure!(open.len() < DEEPEST, "line {}: elements are nested more than {DEEPEST} deep", line());
            let reading = enter(element, &mut open).with_context(|| format!("line {}", line()))?;
            open.push(reading);
        }
        match event {
            Event::End(_) | Event::Empty(_) => {
                readings.extend(open.pop().flatten().filter(|one| one.up > 0 || one.down > 0))
            }
            Event::Eof => bail!("line {}: it ends before </GANGLIA_XML>; the dump was cut short", line()),
            _ => {}
        }
        if open.is_empty() {
            return Ok(readings);
        }
    }
}

fn enter(element: &BytesStart, open: &mut [Option<Reading>]) -> Result<Option<Reading>> {
    let mut attributes = BTreeMap::new();
    for attribute in element.attributes().with_checks(false) {
        let attribute = attribute?;
        // Ganglia does not escape what its config and its metrics hold.
        let raw = attribute.value;
        attributes
            .insert(attribute.key.0, quick_xml::escape::unescape(&raw).map_or(raw.to_string(), Into::into));
    }
    let text = |name: &str| attributes.get(name).cloned().unwrap_or_default();
    let number =
        |name: &str| text(name).trim().parse::<f64>().ok().filter(|value| value.is_finite() && *value >= 0.0);
    let around = open.last_mut().and_then(Option::as_mut);
    match (element.name().0, around) {
        ("GRID" | "CLUSTER", _) => {
            return Ok(Some(Reading { name: text("NAME"), kind: "summary", ..Reading::default() }));
        }
        ("HOST", cluster) => {
            let is_up = number("TN").zip(number("TMAX")).is_none_or(|(silent, usual)| silent < 4.0 * usual);
            let (cluster, up, down) =
                (cluster.map(|cluster| cluster.name.clone()), is_up.into(), (!is_up).into());
            return Ok(Some(Reading {
                name: text("NAME"),
                kind: "host",
                cluster,
                up,
                down,
                ..Reading::default()
            }));
        }
        ("HOSTS", Some(sum)) => {
            [sum.up, sum.down] = ["UP", "DOWN"].map(|name| number(name).unwrap_or(0.0) as u64)
        }
        ("METRIC", Some(host)) => {
            number("VAL").into_iter().for_each(|value| host.note(&text("NAME"), value, 1.0))
        }
        ("METRICS", Some(sum)) => number("SUM")
            .into_iter()
            .for_each(|value| sum.note(&text("NAME"), value, number("NUM").unwrap_or(1.0))),
        _ => {}
    }
    Ok(None)
}

/// This machine, as the operating system describes it.
pub(crate) fn this_machine() -> Reading {
    let (machine, described) =
        (rustix::system::sysinfo(), std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
    let speed = described
        .lines()
        .find_map(|line| line.strip_prefix("cpu MHz")?.split_once(':')?.1.trim().parse::<f64>().ok());
    let bytes = |units: u64| Some(units * u64::from(machine.mem_unit));
    Reading {
        name: rustix::system::uname().nodename().to_string_lossy().into(),
        kind: "host",
        up: 1,
        cpus: std::thread::available_parallelism().ok().map(|cpus| cpus.get() as u64),
        speed_mhz: speed.map(|speed| speed as u64),
        memory_bytes: bytes(machine.totalram),
        free_memory_bytes: bytes(machine.freeram),
        load: Some(machine.loads[0] as f64 / 65536.0),
        ..Reading::default()
    }
}

/// Finds a batch system's node or slot, whether or not either name has a domain.
pub(crate) fn index<'a>(readings: &'a [Reading]) -> impl Fn(&str) -> Option<&'a Reading> {
    let short = |name: &str| match name.parse::<std::net::IpAddr>() {
        Ok(_) => name.to_owned(),
        Err(_) => name.split('.').next().unwrap_or(name).to_ascii_lowercase(),
    };
    let hosts = || readings.iter().filter(|reading| reading.kind == "host");
    let names = hosts()
        .map(|host| (short(&host.name), host))
        .chain(hosts().map(|host| (host.name.to_ascii_lowercase(), host)));
    let by_name: BTreeMap<_, _> = names.collect();
    move |node| {
        let name = node.rsplit('@').next().unwrap_or(node);
        by_name.get(&name.to_ascii_lowercase()).or_else(|| by_name.get(&short(name))).copied()
    }
}
