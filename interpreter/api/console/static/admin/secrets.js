// A project's secrets. Their values go to the server, and never come back.

import { path } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { dangerButton, formButton, input, table, when } from "./parts.js";

const AWS_FIELDS = {
  access_key_id: "Access key id",
  region: "Region",
  role_arn: "Role to assume",
  endpoint_url: "Endpoint URL",
};

/** A form for a new secret, or to replace one. What the form has no field for is kept. */
function secretForm({ api, project }, { name, hosts = [], updated_at, kind, ...earlier } = {}) {
  const forAws = Object.entries(AWS_FIELDS).map(([key, label]) => input(label, key, { value: earlier[key] }));
  const submit = ({ name, value, hosts, ...typed }) => {
    const aws = Object.fromEntries(Object.entries(typed).map(([key, text]) => [key, text.trim() || null]));
    const request = {
      ...(aws.access_key_id ? { ...earlier, kind: "aws" } : {}),
      ...aws,
      value,
      hosts: hosts.split(/[\s,;]+/).filter(Boolean),
    };
    return api.put(path`v1/projects/${project}/secrets/${name.trim()}`, request).catch((error) => {
      // Elsewhere in the console, that field is the answer to a prompt.
      error.message = error.message.replace(/^value:/, "“Value”:");
      throw error;
    });
  };
  return {
    title: name ? `Replace ${name}` : "New secret",
    verb: "Save",
    body: [
      input("Name", "name", { required: true, value: name, readonly: Boolean(name), placeholder: "API_KEY" }),
      input("Value", "value", { required: true, type: "password", autocomplete: "off" }),
      input("Hosts", "hosts", { required: true, value: hosts.join(", "), placeholder: "api.example.com" }),
      h("details", { open: kind === "aws" }, h("summary", {}, "For an AWS key"), h("div.stack", {}, forAws)),
    ],
    submit,
  };
}

export function secretsPage(context) {
  const { api, project, projects } = context;
  const actions = (secret) => {
    const replace = formButton(context, "Replace", ".link", () => secretForm(context, secret));
    replace.ariaLabel = `Replace ${secret.name}`;
    const remove = () => api.request("DELETE", path`v1/projects/${project}/secrets/${secret.name}`);
    return [
      replace,
      dangerButton(context, "Delete", secret.name, "Its placeholders will stand for nothing.", remove),
    ];
  };
  const list = table(
    "Secrets",
    {
      Name: ({ name }) => h("code", {}, name),
      Kind: ({ kind }) => (kind === "aws" ? "AWS" : kind),
      Hosts: ({ hosts }) => hosts.join(", "),
      Set: ({ updated_at }) => when(updated_at),
      Actions: actions,
    },
    "No secrets",
  );
  return {
    about: `Code in ${projects.nameOf(project)} gets a placeholder for each, which the proxy replaces on the way to its hosts.`,
    tools: formButton(context, "New secret", ".primary", () => secretForm(context)),
    body: list.element,
    refresh: async () => list.draw((await api.get(path`v1/projects/${project}/secrets`)).items),
  };
}
