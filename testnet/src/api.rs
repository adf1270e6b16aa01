//! Calls to a daemon that may be dead or paused. The `intertie` command would wait for it, and costs a process a call.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::member::Member;

const TIMEOUT: Duration = Duration::from_secs(5);

/// The status and the body, or `None` without an answer: the request may then have taken effect or not.
pub(crate) fn call(member: &Member, method: &str, route: &str, body: &[u8]) -> Option<(u16, String)> {
    let mut socket = member.connect().ok()?;
    socket.set_read_timeout(Some(TIMEOUT)).ok()?;
    // Under HTTP/1.0 the answer is all that comes until the connection closes.
    let head = format!(
        "{method} /v1/{route} HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    socket.write_all(&[head.as_bytes(), body].concat()).ok()?;
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).ok()?;
    let answer = String::from_utf8_lossy(&answer);
    let (head, body) = answer.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}

pub(crate) fn json(member: &Member, method: &str, route: &str, body: &[u8]) -> Option<Value> {
    serde_json::from_str(&call(member, method, route, body)?.1).ok()
}

/// The items of all pages.
pub(crate) fn list(member: &Member, route: &str) -> Option<Vec<Value>> {
    let (mut items, mut after) = (Vec::new(), Some(String::new()));
    while let Some(cursor) = after {
        let mut page = json(member, "GET", &format!("{route}?after={cursor}"), &[])?;
        items.append(page["items"].as_array_mut()?);
        after = page["next"].as_str().map(str::to_owned);
    }
    Some(items)
}

/// One connection for many calls, so that a benchmark's own side costs little.
pub(crate) struct Session(BufReader<UnixStream>);

impl Session {
    pub(crate) fn open(member: &Member) -> Result<Self> {
        Ok(Self(BufReader::new(
            member.connect().with_context(|| format!("the daemon of {} has ended", member.name))?,
        )))
    }

    pub(crate) fn ask(&mut self, route: &str, body: &Value) -> Result<()> {
        let body = body.to_string();
        let head = format!(
            "POST /v1/{route} HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {}",
            body.len()
        );
        Ok(self.0.get_mut().write_all(format!("{head}\r\n\r\n{body}").as_bytes())?)
    }

    /// A refusal is an error.
    pub(crate) fn answer(&mut self) -> Result<Value> {
        let lines = self.0.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let head = lines.collect::<Result<Vec<_>, _>>()?;
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.context("a daemon gave no answer")?.parse()?];
        self.0.read_exact(&mut body)?;
        ensure!(head[0].ends_with("200 OK"), "a daemon refused: {}", String::from_utf8_lossy(&body));
        Ok(serde_json::from_slice(&body)?)
    }

    pub(crate) fn post(&mut self, route: &str, body: &Value) -> Result<Value> {
        self.ask(route, body).and_then(|()| self.answer())
    }
}

/// A tar archive of one file.
pub(crate) fn archive(name: &str, content: &str) -> Option<Vec<u8>> {
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    tar.append_data(&mut header, name, content.as_bytes()).ok()?;
    tar.into_inner().ok()
}
