// Reads from the service, and keeps the page's place in the URL's fragment.

export class Refused extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

const stated = (values) => Object.entries(values).filter(([, value]) => value !== undefined && value !== "");

export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const link = (values) => `#${new URLSearchParams(stated(values))}`;

// For this tab only, and never in a URL.
export const rememberToken = (token) => sessionStorage.setItem("token", token);

export async function get(path, query = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { accept: "application/json", ...(token && { authorization: `Bearer ${token}` }) };
  const reply = await fetch(`v1/${path}?${new URLSearchParams(stated(query))}`, { headers });
  const body = await reply.json();
  if (!reply.ok) throw new Refused(reply.status, body.detail);
  return body;
}
