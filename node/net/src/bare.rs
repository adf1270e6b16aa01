//! The other end of a daemon's link with no site behind it, for tests and benchmarks that choose every frame.

use std::future::poll_fn;
use std::time::Duration;

use anyhow::Result;
use intertie_protocol::{Opening, WIRE_VERSION, WorkingKey, codec};
use libp2p::core::muxing::{StreamMuxerExt, SubstreamBox};
use libp2p::core::transport::{DialOpts, PortUse};
use libp2p::core::{Endpoint, upgrade};
use libp2p::{Transport, identity, noise, tcp, yamux};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};

use super::frames::{push_frame, read_frame};

/// The bytes that select the protocol. They are spelled out, so that a change in how libp2p negotiates is noticed.
const NEGOTIATION: &[u8] = b"\x13/multistream/1.0.0\n\x0c/intertie/1\n";

/// A link to a daemon. Its methods block, and the connection makes progress only during a call.
pub struct BareLink {
    stream: Compat<SubstreamBox>,
    runtime: Runtime,
    /// How long a call may take. A call that takes longer fails, and leaves the link unusable.
    pub patience: Duration,
}

impl BareLink {
    /// Connects and proves the key of `secret` to the transport, but sends no hello.
    pub fn open(address: &str, secret: [u8; 32]) -> Result<Self> {
        let keys = identity::Keypair::ed25519_from_bytes(secret)?;
        let address = super::stack::multiaddr(address.parse()?, crate::Transport::Tcp);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let stream = runtime.block_on(async {
            let mut transport = tcp::tokio::Transport::new(tcp::Config::new().nodelay(true))
                .upgrade(upgrade::Version::V1)
                .authenticate(noise::Config::new(&keys)?)
                .multiplex(yamux::Config::default())
                .boxed();
            let options = DialOpts { role: Endpoint::Dialer, port_use: PortUse::New };
            let (_, mut muxer) = transport.dial(address, options)?.await?;
            let mut stream = poll_fn(|cx| muxer.poll_outbound_unpin(cx)).await?.compat();
            tokio::spawn(poll_fn(move |cx| muxer.poll_unpin(cx)));
            stream.write_all(NEGOTIATION).await?;
            stream.read_exact(&mut [0; NEGOTIATION.len()]).await?;
            anyhow::Ok(stream)
        })?;
        Ok(Self { stream, runtime, patience: Duration::from_secs(60) })
    }

    /// Opens a link, and says hello as the site with this key would.
    pub fn greet(address: &str, key: &WorkingKey) -> Result<Self> {
        let (mut link, certificate) = (Self::open(address, key.secret())?, key.certificate().clone());
        link.send(&codec::encode(&Opening::Hello { oldest: 1, newest: WIRE_VERSION, certificate }))?;
        Ok(link)
    }

    pub fn send(&mut self, payload: &[u8]) -> Result<()> {
        let mut frame = Vec::new();
        push_frame(&mut frame, payload);
        self.write(&frame)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.runtime.block_on(async {
            tokio::time::timeout(self.patience, self.stream.write_all(bytes)).await??;
            // Yielding lets the connection's own task put the bytes on the wire.
            tokio::task::yield_now().await;
            std::io::Result::Ok(())
        })?)
    }

    /// Returns the next frame, which may be a heartbeat.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let frame = read_frame(&mut self.stream, codec::LARGEST);
        Ok(self.runtime.block_on(async { tokio::time::timeout(self.patience, frame).await })??)
    }
}
