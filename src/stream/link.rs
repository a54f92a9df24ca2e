//! One connection to one stream's leader, from dialling to the first fault. It decides nothing.

use anyhow::{Result, anyhow, bail};
use rabbitmq_stream_protocol::{
    ResponseCode, ResponseKind,
    commands::{
        declare_publisher::DeclarePublisherCommand, delete_publisher::DeletePublisherCommand,
        query_publisher_sequence::QueryPublisherRequest,
    },
};
use tokio::sync::mpsc;

use super::{
    connection::{ACCESS_REFUSED, CORRELATION, Connection, Frame, NO_SUCH_STREAM, OK},
    locate::connect_to_leader,
};
use crate::{
    config::Settings,
    outbox::streams::{DialId, Messages, News, Order},
};

const PUBLISHER: u8 = 0;
/// The command and its version.
const PUBLISH: [u8; 4] = [0, 2, 0, 1];
/// The size, the command, the publisher and the count.
const FRAME_OVERHEAD: usize = 13;
/// The number and the size.
const MESSAGE_OVERHEAD: usize = 12;

/// Carries out orders until the link fails. Returns why, and whether the broker may have left a gap.
pub async fn serve(
    settings: &Settings,
    link: DialId,
    stream: &str,
    orders: mpsc::UnboundedReceiver<Order>,
    tell: impl Fn(News),
) -> (anyhow::Error, bool) {
    let mut may_have_gap = false;
    let Err(error) = publish(settings, link, stream, orders, tell, &mut may_have_gap).await;
    (error, may_have_gap)
}

async fn publish(
    settings: &Settings,
    link: DialId,
    stream: &str,
    mut orders: mpsc::UnboundedReceiver<Order>,
    tell: impl Fn(News),
    may_have_gap: &mut bool,
) -> Result<std::convert::Infallible> {
    let (mut connection, mut declared) = (check_writable(settings, stream).await?, String::new());
    tell(News::Up { link, max_message_bytes: connection.frame_max.saturating_sub(FRAME_OVERHEAD + MESSAGE_OVERHEAD) });
    loop {
        let order = tokio::select! {
            Some(order) = orders.recv() => order,
            frame = connection.next_frame() => {
                match frame?.kind {
                    ResponseKind::PublishConfirm(confirm) => tell(News::Confirmed { link, numbers: confirm.publishing_ids }),
                    ResponseKind::MetadataUpdate(_) => bail!("the stream {stream:?} has lost its leader"),
                    ResponseKind::PublishError(refusal) => {
                        let code = refusal.publishing_errors.first().map(|error| &error.error_code);
                        *may_have_gap = code != Some(&ResponseCode::PublisherDoesNotExist);
                        bail!("the stream {stream:?} refused a message: {:?}", code.unwrap_or(&ResponseCode::InternalError));
                    }
                    _ => {}
                }
                continue;
            }
        };
        match order {
            Order::Ask { writers, .. } => {
                let mut last = Vec::new();
                for writer in writers {
                    last.push(
                        match connection.call(QueryPublisherRequest::new(CORRELATION, writer, stream.into())).await? {
                            Frame { code: Some(OK), kind: ResponseKind::QueryPublisherSequence(answer) } => {
                                Some(answer.from_response())
                            }
                            _ => None,
                        },
                    );
                }
                tell(News::Sequences { link, last });
            }
            Order::Send { writer, messages, .. } => {
                if writer != declared {
                    connection.call(DeletePublisherCommand::new(CORRELATION, PUBLISHER)).await?;
                    declare(&mut connection, stream, Some(writer.clone())).await?;
                    declared = writer;
                }
                frame(&messages, connection.frame_max, &mut connection.socket.outgoing);
            }
            Order::Look(_) | Order::Dial { .. } | Order::HangUp(_) => unreachable!("these are not for a link"),
        }
    }
}

/// Declares a publisher with no name, so that a missing permission shows before any row has a number.
pub async fn check_writable(settings: &Settings, stream: &str) -> Result<Connection> {
    let mut connection = connect_to_leader(settings, stream).await?;
    declare(&mut connection, stream, None).await.map(|()| connection)
}

async fn declare(connection: &mut Connection, stream: &str, writer: Option<String>) -> Result<()> {
    match connection.call(DeclarePublisherCommand::new(CORRELATION, PUBLISHER, writer, stream.into())).await?.code {
        Some(OK) => Ok(()),
        Some(ACCESS_REFUSED) => {
            Err(anyhow!("the account may not write to the stream {stream:?}; grant it write on that name"))
        }
        Some(NO_SUCH_STREAM) => Err(anyhow!("there is no stream {stream:?}; declare it, as [topology] can")),
        code => Err(anyhow!("the stream {stream:?} takes no publisher now (code {})", code.unwrap_or_default())),
    }
}

/// The codec would take each message apart and put it together again.
fn frame(messages: &Messages, frame_max: usize, output: &mut Vec<u8>) {
    let (mut rest, mut start) = (messages.ends.iter().peekable(), 0);
    while rest.peek().is_some() {
        let (head, mut count) = (output.len(), 0_u32);
        output.extend([0; 4].into_iter().chain(PUBLISH).chain([PUBLISHER]).chain([0; 4]));
        while let Some(&(number, end)) =
            rest.next_if(|(_, end)| count == 0 || output.len() - head + MESSAGE_OVERHEAD + end - start <= frame_max)
        {
            output.extend_from_slice(&number.to_be_bytes());
            output.extend_from_slice(&((end - start) as u32).to_be_bytes());
            output.extend_from_slice(&messages.bytes[start..end]);
            (start, count) = (end, count + 1);
        }
        let size = (output.len() - head - 4) as u32;
        output[head..head + 4].copy_from_slice(&size.to_be_bytes());
        output[head + 9..head + FRAME_OVERHEAD].copy_from_slice(&count.to_be_bytes());
    }
}
