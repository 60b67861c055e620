// oidc-provider on loopback, with a realm for each test. PUT /realms/NAME sets one up, or changes it.

import { createServer } from "node:http";
import { json, text } from "node:stream/consumers";
import Provider from "oidc-provider";

const LOGIN_PAGE = `<!doctype html><html lang="en"><title>Provider</title><form method="post">
  <label>User <input name="user"></label><button>Continue</button><button name="refuse" value="1">Refuse</button>
</form></html>`;
const realms = new Map();

function build(name, origin, { keys, clients, audience, withRefresh }) {
  const account = (sub) => realms.get(name).accounts[sub] ?? undefined;
  const provider = new Provider(`${origin}/${name}`, {
    clients,
    jwks: { keys },
    cookies: { keys: [name], names: { session: `session-${name}` } },
    scopes: ["openid", "offline_access"],
    claims: { email: ["email", "email_verified"], groups: ["groups"] },
    findAccount: (_, sub) => account(sub) && { accountId: sub, claims: () => ({ sub, ...account(sub) }) },
    issueRefreshToken: () => withRefresh,
    rotateRefreshToken: true,
    expiresWithSession: () => false,
    pkce: { required: () => true },
    extraTokenClaims: (_, token) => account(token.accountId),
    interactions: { url: (_, { uid }) => `/${name}/login/${uid}` },
    renderError: (context, out) => (context.body = JSON.stringify(out)),
    ttl: { AccessToken: 600, IdToken: 600, RefreshToken: 600, Interaction: 600, Session: 600, Grant: 600 },
    features: {
      devInteractions: { enabled: false },
      registration: { enabled: true },
      resourceIndicators: {
        getResourceServerInfo: () => ({ audience, scope: "groups", accessTokenFormat: "jwt" }),
      },
    },
  });
  provider.use(async (context, next) => {
    await next();
    if (context.body?.id_token) context.body.id_token = realms.get(name).idToken ?? context.body.id_token;
  });
  provider.on("server_error", (_, error) => console.error(error));
  return provider;
}

/** Takes any user's name with no password, and consents to all that was asked for. */
async function logIn(provider, request, response) {
  const { params, session } = await provider.interactionDetails(request, response);
  if (request.method === "GET" && !session)
    return response.setHeader("Content-Type", "text/html").end(LOGIN_PAGE);
  const form = new URLSearchParams(await text(request));
  if (form.has("refuse"))
    return provider.interactionFinished(request, response, {
      error: "access_denied",
      error_description: "<b>No</b>",
    });
  const accountId = session?.accountId ?? form.get("user");
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  if (params.resource) grant.addResourceScope(params.resource, "groups");
  await provider.interactionFinished(request, response, {
    login: { accountId },
    consent: { grantId: await grant.save() },
  });
}

async function serve(request, response) {
  const origin = `http://127.0.0.1:${server.address().port}`;
  // RFC 8414 puts the well-known part before the realm.
  const url = request.url.replace(/^(\/\.well-known\/[\w-]+)(\/\w+)$/, "$2$1");
  const [, name, next] = url.split("?")[0].split("/");
  if (name === "realms") {
    const settings = await json(request);
    const realm = { requests: [], ...realms.get(next), ...settings };
    // A new provider forgets the refresh tokens that the last one gave out.
    const builtFrom = JSON.stringify([realm.keys, realm.clients, realm.withRefresh]);
    if (builtFrom !== realm.builtFrom) realm.provider = build(next, origin, settings);
    realms.set(next, { ...realm, builtFrom });
    return response.end(JSON.stringify(realm.requests));
  }
  const realm = realms.get(name);
  if (!realm) return response.writeHead(404).end();
  realm.requests.push(url);
  if (realm.isDown) return request.socket.destroy();
  if (next === "login") return logIn(realm.provider, request, response);
  Object.assign(request, { originalUrl: url, url: url.slice(name.length + 1) });
  realm.provider.callback()(request, response);
}

const server = createServer((request, response) =>
  serve(request, response).catch((error) => response.writeHead(500).end(String(error.stack))),
);
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
process.stdin.resume().on("end", () => process.exit());
