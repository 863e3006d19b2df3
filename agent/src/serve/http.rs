//! Serves /metrics. Connections are bounded in number and in time, and carry one request each.

use super::Agent;
use crate::{lock, report::metrics::Exporter};
use anyhow::Result;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};
use subtle::ConstantTimeEq;
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};

const MAX_CONNECTIONS: usize = 256;
const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(2);
const TIME_LIMIT: Duration = Duration::from_secs(20);
const LANDING_PAGE: &str =
    "<!doctype html><title>Ballast</title><h1>Ballast</h1><a href=\"metrics\">Metrics</a>\n";

struct Site {
    agent: Arc<Agent>,
    exporter: Mutex<Exporter>,
    /// Scrapes wait here, and not on threads that the socket's clients need.
    turn: Arc<Semaphore>,
}

pub(super) async fn serve(listener: TcpListener, agent: Arc<Agent>) {
    let site = Arc::new(Site { agent, exporter: Mutex::default(), turn: Semaphore::new(1).into() });
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = Arc::clone(&room).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let site = Arc::clone(&site);
        tokio::spawn(async move {
            let mut server = http1::Builder::new();
            server
                .keep_alive(false)
                .timer(TokioTimer::new())
                .header_read_timeout(REQUEST_TIME_LIMIT)
                .max_buf_size(16 << 10);
            let service = service_fn(|request| respond(Arc::clone(&site), request));
            drop(timeout(TIME_LIMIT, server.serve_connection(TokioIo::new(stream), service)).await);
            drop(place);
        });
    }
}

async fn respond(site: Arc<Site>, request: Request<Incoming>) -> Result<Response<String>> {
    let reply = |status: StatusCode, kind: &str| {
        Response::builder().status(status).header(CONTENT_TYPE, kind)
    };
    let refuse = |status: StatusCode| {
        reply(status, "text/plain").header(WWW_AUTHENTICATE, "Bearer").body(format!("{status}\n"))
    };
    let config = site.agent.config.borrow().clone();
    let shown =
        request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let shown = shown
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, token)| token.trim());
    let admitted = config
        .metrics
        .token_file
        .as_ref()
        .is_none_or(|token| token.0.as_bytes().ct_eq(shown.as_bytes()).into());
    Ok(match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            refuse(StatusCode::METHOD_NOT_ALLOWED)?
        }
        "/" => reply(StatusCode::OK, "text/html").body(LANDING_PAGE.into())?,
        "/metrics" if !admitted => refuse(StatusCode::UNAUTHORIZED)?,
        "/metrics" => {
            // The work goes on if the client hangs up, and keeps its turn until it is done.
            let turn = Arc::clone(&site.turn).acquire_owned().await?;
            let scrape = move || site.scrape(config.metrics.ranks).inspect(|_| drop(turn));
            let page = tokio::task::spawn_blocking(scrape).await??;
            reply(StatusCode::OK, prometheus::TEXT_FORMAT).body(page)?
        }
        _ => refuse(StatusCode::NOT_FOUND)?,
    })
}

impl Site {
    fn scrape(&self, ranks: bool) -> Result<String> {
        let mut exporter = lock(&self.exporter);
        let records: Vec<_> =
            self.agent.core.entries(|_| true)?.into_iter().map(|entry| entry.record).collect();
        exporter.page(&records, ranks, &self.agent.core.health()?)
    }
}
