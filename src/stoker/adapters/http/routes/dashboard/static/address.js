// The page's address holds its filters and the open incident, so that a reload or a copied link shows the same.

const INCIDENT = "#incident-";

export const filter = (name) => new URLSearchParams(location.search).get(name) ?? "";

/** The address with one filter changed. An empty value removes it. */
export function withFilter(name, value) {
  const query = new URLSearchParams(location.search);
  if (value) query.set(name, value);
  else query.delete(name);
  return location.pathname + (query.size ? `?${query}` : "");
}

export const incidentAddress = (id) => INCIDENT + id;
export const linkedIncident = () => (location.hash.startsWith(INCIDENT) ? location.hash.slice(INCIDENT.length) : "");

export function linkIncident(id) {
  history.replaceState(null, "", location.pathname + location.search + (id ? incidentAddress(id) : ""));
}
