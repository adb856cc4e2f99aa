// Requests. The page's base address holds the token.

export class Unreachable extends Error {
  constructor() {
    super("The server does not answer.");
  }
}

/** The labels that a change was meant for are gone, so it is no use sending it again. */
export class Unseen extends Error {}

async function request(path, options) {
  const response = await fetch(`../api/${path}`, options).catch(() => null);
  // A server that was started again has another token.
  if (!response || response.status === 403) throw new Unreachable();
  if (!response.ok) throw new (response.status === 412 ? Unseen : Error)(await response.text());
  return response;
}

export const fetched = (path, query) => request(`${path}?${new URLSearchParams(query)}`);

export const get = async (path, query) => (await fetched(path, query)).json();

export async function post(path, body = {}) {
  return (await request(path, { method: "POST", body: JSON.stringify(body) })).json();
}
