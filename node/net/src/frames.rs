//! Frames: a length of four bytes, then one encoded value. An empty frame is a heartbeat.

use std::io;

use intertie_protocol::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The most bytes in an opening or a delivery, which are far smaller than a message may be.
const LARGEST_OPENING: usize = 4096;

/// Reads one frame. A frame longer than `largest` is not read, and gives [`io::ErrorKind::FileTooLarge`].
pub(super) async fn read_frame(stream: &mut (impl AsyncRead + Unpin), largest: usize) -> io::Result<Vec<u8>> {
    let length = stream.read_u32_le().await? as usize;
    if length > largest {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("a frame of {length} bytes")));
    }
    // The buffer grows with what arrives, so that a peer cannot use up memory just by announcing a length.
    let mut frame = Vec::with_capacity(length.min(16 << 10));
    match stream.take(length as u64).read_to_end(&mut frame).await? == length {
        true => Ok(frame),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

pub(super) fn push_frame(buffer: &mut Vec<u8>, payload: &[u8]) {
    buffer.extend((payload.len() as u32).to_le_bytes());
    buffer.extend(payload);
}

/// Reads one small frame and decodes it. A value that does not decode gives [`io::ErrorKind::InvalidData`].
pub async fn read_value<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    read_larger_value(stream, LARGEST_OPENING).await
}

pub async fn read_larger_value<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    largest: usize,
) -> io::Result<T> {
    let frame = read_frame(stream, largest).await?;
    codec::decode(&frame).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub async fn write_value<T: Serialize>(stream: &mut (impl AsyncWrite + Unpin), value: &T) -> io::Result<()> {
    let mut buffer = Vec::new();
    push_frame(&mut buffer, &codec::encode(value));
    stream.write_all(&buffer).await?;
    stream.flush().await
}
