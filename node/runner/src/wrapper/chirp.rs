//! Chirp, the protocol by which a job under HTCondor reads and writes files in its submit folder. HTCondor's machines
//! share no folder with the daemon.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::Path;

const BLOCK: usize = 256 << 10;

/// A file in the submit folder, on a connection of its own to the job's starter.
pub(super) struct RemoteFile {
    link: BufReader<TcpStream>,
    number: i64,
}

impl RemoteFile {
    pub(super) fn open(name: &str) -> io::Result<Self> {
        Self::open_as(name, "r")
    }

    fn open_as(name: &str, flags: &str) -> io::Result<Self> {
        let config =
            fs::read_to_string(".chirp.config").map_err(|_| io::Error::other("HTCondor's Chirp is off"))?;
        let [host, port, cookie] = config.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(ErrorKind::InvalidData.into());
        };
        let link = BufReader::new(TcpStream::connect((host, port.parse().map_err(io::Error::other)?))?);
        let mut file = Self { link, number: 0 };
        file.ask(&format!("cookie {cookie}"), &[])?;
        file.number = file.ask(&format!("open {name} {flags} {}", 0o600), &[])?;
        // A line about the file follows.
        file.link.read_line(&mut String::new())?;
        Ok(file)
    }

    pub(super) fn read_at(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let length = self.ask(&format!("pread {} {} {offset}", self.number, buffer.len()), &[])? as usize;
        self.link.read_exact(buffer.get_mut(..length).ok_or(ErrorKind::InvalidData)?)?;
        Ok(length)
    }

    /// Each request is answered with a number, which is negative for an error.
    fn ask(&mut self, request: &str, data: &[u8]) -> io::Result<i64> {
        const DOES_NOT_EXIST: i64 = -3;
        let mut line = String::new();
        self.link.get_mut().write_all(&[request.as_bytes(), b"\n", data].concat())?;
        self.link.read_line(&mut line)?;
        match line.trim().parse().map_err(io::Error::other)? {
            DOES_NOT_EXIST => Err(ErrorKind::NotFound.into()),
            code @ ..0 => Err(io::Error::other(format!("HTCondor's Chirp answers {code}"))),
            number => Ok(number),
        }
    }
}

impl Write for RemoteFile {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Ok(self.ask(&format!("write {} {}", self.number, data.len()), data)? as usize)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.ask(&format!("fsync {}", self.number), &[]).map(drop)
    }
}

/// Copies a file to the submit folder, where it appears whole or not at all.
pub(super) fn send_home(path: &Path) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut from = BufReader::with_capacity(BLOCK, File::open(path)?);
    let mut to = RemoteFile::open_as(&format!("{name}.part"), "wct")?;
    io::copy(&mut from, &mut to)?;
    to.flush()?;
    to.ask(&format!("close {}", to.number), &[])?;
    to.ask(&format!("rename {name}.part {name}"), &[]).map(drop)
}
