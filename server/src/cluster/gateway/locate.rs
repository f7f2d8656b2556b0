//! Finds the server that has what a request is for, or that should get it.

use thawbox_cluster::placement::Needs;

use super::subject::Subject;
use crate::cluster::claims;
use crate::cluster::context::{Peer, needs_of};
use crate::error::ApiError;

use super::{Gateway, Journey};

pub enum Place {
    /// This server, with no need to own anything.
    Anywhere,
    Server(Peer),
    /// All that could take it have declined.
    Nowhere,
}

impl Gateway {
    pub(super) async fn locate(&self, subject: &Subject, journey: &Journey<'_>) -> Result<Place, ApiError> {
        match subject {
            Subject::Guest(id) => self.locate_sandbox(id, None, journey).await,
            Subject::Sandbox { id, tenant } => self.locate_sandbox(id, Some(tenant), journey).await,
            Subject::Claimed(key) => {
                let name = key.name(&self.context);
                let claim = match self.context.claims.get(&name).filter(|_| journey.trusts_copy) {
                    Some(claim) => Some(claim),
                    None => self.context.claims.fetch(&name).await?,
                };
                let Some(claim) = claim else { return Ok(self.place(&journey.needs, journey)) };
                match claims::sandbox_of(&self.context, &claim, journey.trusts_copy).await? {
                    Some(id) => self.locate_sandbox(&id, None, journey).await.map(|place| match place {
                        Place::Anywhere => self.place(&journey.needs, journey),
                        place => place,
                    }),
                    None => self.owner_or_place(claim.spec.server.as_deref(), &journey.needs, journey).await,
                }
            }
            _ => Ok(self.place(&journey.needs, journey)),
        }
    }

    async fn locate_sandbox(
        &self,
        id: &str,
        tenant: Option<&str>,
        journey: &Journey<'_>,
    ) -> Result<Place, ApiError> {
        let known = self.context.sandboxes.get(id);
        let object = if known.is_some() && journey.trusts_copy {
            known
        } else if known.is_none() && self.transfers.owned.get(id).is_some() {
            // It is starting, or has ended.
            None
        } else {
            let _lookup = if known.is_none() { Some(self.lookups.acquire().await) } else { None };
            self.context.sandboxes.fetch(id).await.or_else(|error| known.map(Some).ok_or(error))?
        };
        match object.filter(|object| tenant.is_none_or(|tenant| tenant == object.spec.tenant)) {
            Some(object) => {
                self.owner_or_place(object.spec.server.as_deref(), &needs_of(&object.spec), journey).await
            }
            None => Ok(Place::Anywhere),
        }
    }

    async fn owner_or_place(
        &self,
        owner: Option<&str>,
        needs: &Needs,
        journey: &Journey<'_>,
    ) -> Result<Place, ApiError> {
        Ok(match self.context.membership.alive(owner).await? {
            Some(owner) if journey.declined.contains(&owner.name) => Place::Nowhere,
            Some(owner) => Place::Server(owner),
            None => self.place(needs, journey),
        })
    }

    /// If no server seems to have room, one is asked all the same: the request may need none, and the copy can lag.
    fn place(&self, needs: &Needs, Journey { declined, .. }: &Journey) -> Place {
        let membership = &self.context.membership;
        let any = || {
            let mut servers = membership.responsive();
            let is_staying = |id: &String| {
                declined.contains(id) && membership.servers.get(id).is_some_and(|server| server.spec.ready)
            };
            let is_draining = self.context.is_draining();
            let has_been_asked =
                declined.iter().any(|id| is_staying(id) && !(is_draining && *id == membership.id));
            servers.retain(|server| !has_been_asked && !declined.contains(&server.name));
            servers.into_iter().max_by_key(|server| {
                (server.spec.format >= needs.format, server.spec.ready, server.name == membership.id)
            })
        };
        self.context.place(needs, declined).or_else(any).map_or(Place::Nowhere, Place::Server)
    }
}
