//! The site's ports and certificate, and whether it and its partners can be reached.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use intertie_net::Transport;
use intertie_protocol::Span;

use super::{Finding, Patient};
use crate::config::Loaded;
use crate::tls;

const PATIENCE: Duration = Duration::from_secs(3);

pub(super) fn ports(patient: &Patient, Loaded { config, .. }: &Loaded) -> Vec<Finding> {
    let (all, is_up) = (config.ports(), patient.status.is_some());
    let problems = all.iter().filter_map(|port| match port.try_bind() {
        Ok(()) if is_up => Some(Finding::warning(
            format!("the daemon does not listen on {port}"),
            "a new address needs `intertie restart`; jobs run on",
        )),
        Err(error) if !is_up || error.kind() != io::ErrorKind::AddrInUse => {
            Some(Finding::failed(format!("cannot listen on {port}: {error}"), port.remedy()))
        }
        _ => None,
    });
    let names: Vec<_> = all.iter().map(ToString::to_string).collect();
    Finding::all_or(problems, format!("{}: {}", if is_up { "listening" } else { "free" }, names.join(", ")))
}

pub(super) fn tls(patient: &Patient, Loaded { config, .. }: &Loaded) -> Vec<Finding> {
    let Some(url) = config.api_url() else { return vec![Finding::ok("the API does not listen on TCP")] };
    let (files, is_own) = (tls::files(config, &patient.folder), config.api.certificate.is_none());
    if is_own && !files[0].exists() {
        return vec![Finding::ok("the daemon will sign a certificate as it starts")];
    }
    let renew = format!(
        "{}, and run `intertie policy reload`",
        if is_own { "delete api.pem" } else { "get a new one" }
    );
    let read = || {
        let (_, own) = tls::load(config, &patient.folder)?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&own)?;
        let host = url.trim_start_matches("https://").rsplit_once(':').map_or(&url[8..], |(host, _)| host);
        let name = host.trim_matches(['[', ']']).try_into()?;
        let covers = tokio_rustls::rustls::client::verify_server_name(&(&own).try_into()?, &name).is_ok();
        anyhow::Ok((
            covers,
            parsed.validity().time_to_expiration().map(|left| Span::days(left.whole_days() as u64)),
        ))
    };
    vec![match read() {
        Err(error) => Finding::failed(
            format!("{error:#}"),
            "mend `certificate` and `key` under [api], with the key in keys/ and owned by the daemon's user",
        ),
        Ok((_, None)) => Finding::failed("the API's certificate has expired, or is not valid yet", renew),
        Ok((false, _)) => Finding::warning(
            format!("the API's certificate is not for {url}"),
            format!("set `url` under [api]; or {renew}"),
        ),
        Ok((_, Some(left))) if left < Span::days(14) => {
            Finding::warning("the API's certificate expires within 14 days", renew)
        }
        Ok(_) => Finding::ok(format!("{} is good for {url}", files[0].display())),
    }]
}

/// Without a daemon nothing would answer, so only its name is looked up.
fn try_address(address: &str, connects: bool) -> io::Result<()> {
    let found: Vec<_> = address.to_socket_addrs()?.take(4).collect();
    let mut tries =
        found.iter().filter(|_| connects).map(|one| TcpStream::connect_timeout(one, PATIENCE).map(drop));
    tries.try_fold(Ok(()), |_, tried| tried.is_err().then_some(tried)).unwrap_or(Ok(()))
}

pub(super) fn reachability(patient: &Patient, Loaded { config, .. }: &Loaded) -> Vec<Finding> {
    let addresses = match &patient.status {
        Some(status) => status.addresses.clone(),
        None => crate::daemon::addresses(config).unwrap_or_default(),
    };
    let connects = patient.status.is_some() && config.net().transports.contains(&Transport::Tcp);
    let tried: Vec<_> = std::thread::scope(|scope| {
        let tries: Vec<_> =
            addresses.iter().map(|one| scope.spawn(move || (one, try_address(one, connects)))).collect();
        tries.into_iter().filter_map(|tried| tried.join().ok()).collect()
    });
    let silent = tried.iter().filter_map(|(address, tried)| {
        let finding =
            format!("partners are told {address}, which fails from here: {}", tried.as_ref().err()?);
        Some(Finding::warning(
            finding,
            "mend `advertise` under [network], the DNS name or the forwarded port",
        ))
    });
    let is_loopback =
        |address: &String| address.parse::<SocketAddr>().is_ok_and(|one| one.ip().is_loopback());
    let inward = (addresses.iter().all(is_loopback) && patient.partners.is_empty()).then(|| {
        let remedy = "unless this is a trial, set `listen = \"0.0.0.0:7401\"` under [network], and restart";
        Finding::warning("only sites on this machine can reach it", remedy)
    });
    let away = patient.partners.iter().filter(|peer| !peer.connected).map(|peer| {
        let finding =
            format!("there is no link to the partner {} at {}", peer.name, peer.addresses.join(", "));
        Finding::warning(
            finding,
            "ask whether its daemon runs; one of the two sites must let in its port, for TCP or UDP",
        )
    });
    let own = if connects { "its addresses answer from this machine" } else { "its addresses resolve" };
    let well = match patient.partners.len() {
        0 => format!("{own}; only a partner can show that they do from outside"),
        count => format!("{own}, and {count} of {count} partners are connected"),
    };
    Finding::all_or(silent.chain(inward).chain(away), well)
}
