//! Lets blocking code read from or write to a stream. It runs on a thread of its own, and fails once the stream stalls or
//! the caller is dropped.

use std::io::{self, BufReader, BufWriter};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::io::SyncIoBridge;

use super::files::BUFFER;
use super::transfer::{STALL, UNREAD};

/// Copies until `from` ends. It fails if `from` gives nothing for `patience`.
pub(super) async fn pump(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    patience: Duration,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    while let count @ 1.. = timeout(patience, from.read(&mut buffer)).await?? {
        timeout(UNREAD, to.write_all(&buffer[..count])).await??;
        // The other end may be waiting for exactly these bytes before it sends any more.
        if count < buffer.len() {
            timeout(UNREAD, to.flush()).await??;
        }
    }
    timeout(UNREAD, to.flush()).await?
}

pub(crate) async fn reading<T: Send + 'static>(
    from: &mut (impl AsyncRead + Unpin),
    work: impl FnOnce(&mut BufReader<SyncIoBridge<DuplexStream>>) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    reading_with(from, STALL, work).await
}

pub(super) async fn reading_with<T: Send + 'static>(
    from: &mut (impl AsyncRead + Unpin),
    patience: Duration,
    work: impl FnOnce(&mut BufReader<SyncIoBridge<DuplexStream>>) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (mut near, far) = duplex(BUFFER);
    let mut far = BufReader::with_capacity(64 << 10, SyncIoBridge::new(far));
    let mut work = spawn_blocking(move || work(&mut far));
    tokio::select! {
        done = &mut work => return done?,
        _ = pump(from, &mut near, patience) => {}
    }
    // The work still takes all that has come, and then sees the end.
    drop(near);
    work.await?
}

pub(super) async fn writing<T: Send + 'static>(
    to: &mut (impl AsyncWrite + Unpin),
    work: impl FnOnce(BufWriter<SyncIoBridge<DuplexStream>>) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (mut near, far) = duplex(BUFFER);
    let far = BufWriter::with_capacity(64 << 10, SyncIoBridge::new(far));
    let work = spawn_blocking(move || work(far));
    pump(&mut near, to, UNREAD).await?;
    work.await?
}
