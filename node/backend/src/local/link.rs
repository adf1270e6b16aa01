//! The daemon's end of the socket to a wrapper. The runner's `wrapper::followers` has the other end, and says what passes.

use std::io::{self, ErrorKind};

use intertie_protocol::Time;
use intertie_runner::wrapper::folder::{Folder, nobody_listens};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Returns once the contract has no live wrapper.
pub(super) async fn follow(folder: &Folder, started: &mut impl FnMut(Time)) -> io::Result<()> {
    // Only a refused connection proves the wrapper dead; a closed one does not.
    while let Some(mut wrapper) = connect(folder).await? {
        while let Ok(time) = wrapper.read_u64().await {
            started(Time(time));
        }
    }
    Ok(())
}

pub(super) async fn cancel(folder: &Folder) -> io::Result<()> {
    while let Some(mut wrapper) = connect(folder).await? {
        if wrapper.write_u8(0).await.is_ok() {
            break;
        }
    }
    Ok(())
}

async fn connect(folder: &Folder) -> io::Result<Option<tokio::net::UnixStream>> {
    let attempt = async { tokio::net::UnixStream::connect(&folder.address()?.path).await };
    match attempt.await {
        Ok(wrapper) => Ok(Some(wrapper)),
        // A reset means that the listener closed while this connection waited in its queue.
        Err(error) if nobody_listens(&error) || error.kind() == ErrorKind::ConnectionReset => Ok(None),
        Err(error) => Err(error),
    }
}
